"""Running a user's program: no shell, bounded output, and no survivors of a cancellation."""

import asyncio
import os
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from autoscaler_adapter.core.model.errors import ErrorKind
from autoscaler_adapter.drivers.contract import DriverError
from autoscaler_adapter.telemetry import redact, redact_tail

_STDERR_KEPT = 64 * 2**10
_STDERR_SHOWN = 600
# A daemon that the program started may hold its pipes open for ever.
_PIPES_CLOSE_WITHIN = 1.0


@dataclass(frozen=True, slots=True)
class ProgramResult:
    status: int
    stdout: bytes
    stderr: str  # its end, masked before it was cut
    overflowed: bool  # stdout is cut short


class _Capture(asyncio.SubprocessProtocol):
    def __init__(self, max_output: int) -> None:
        self.max_output = max_output
        self.stdout, self.stderr = bytearray(), bytearray()
        self.overflowed = False
        self.exited, self.drained = asyncio.Event(), asyncio.Event()
        self.finished = asyncio.Event()  # exited or overflowed
        self._open_pipes = {1, 2}

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == 2:
            self.stderr += data
            del self.stderr[:-_STDERR_KEPT]
        elif self.overflowed or len(self.stdout) + len(data) > self.max_output:
            self.overflowed = True
            self.finished.set()
        else:
            self.stdout += data

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        self._open_pipes.discard(fd)
        if not self._open_pipes:
            self.drained.set()

    def process_exited(self) -> None:
        self.exited.set()
        self.finished.set()


async def run_program(
    command: Sequence[str],
    *,
    cwd: Path,
    env: Mapping[str, str],
    stdin: bytes = b"",
    grace: float = 5.0,
    max_output: int = 8 * 2**20,
    end_on_overflow: bool = False,
) -> ProgramResult:
    """When cancelled, the program's process group gets TERM, and KILL after `grace` seconds."""
    base = {k: v for k, v in os.environ.items() if k in ("PATH", "HOME", "LANG") or k[:3] == "LC_"}
    try:
        transport, capture = await asyncio.get_running_loop().subprocess_exec(
            lambda: _Capture(max_output),
            *command,
            cwd=cwd,
            env={**base, **env},
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        hint = "check its path, its execute permission and its #! line"
        raise DriverError(ErrorKind.INVALID, f"cannot run {command[0]} ({cause})", hint) from None
    try:
        pipe = cast(asyncio.WriteTransport, transport.get_pipe_transport(0))
        if not pipe.is_closing():
            pipe.write(stdin)
            pipe.close()
        await (capture.finished if end_on_overflow else capture.exited).wait()
        if capture.exited.is_set():
            await _wait(capture.drained, _PIPES_CLOSE_WITHIN)
    finally:
        try:
            if not capture.exited.is_set():
                await _end_group(transport.get_pid(), capture.exited, grace)
        finally:
            transport.close()
    status, stderr = transport.get_returncode() or 0, _last_words(capture.stderr)
    return ProgramResult(status, bytes(capture.stdout), stderr, capture.overflowed)


def _last_words(stderr: bytearray) -> str:
    text = stderr.decode(errors="replace")
    if len(stderr) == _STDERR_KEPT:
        return redact_tail(text.lstrip("\N{REPLACEMENT CHARACTER}")).strip()[-_STDERR_SHOWN:]
    return redact(text).strip()[-_STDERR_SHOWN:]


async def _end_group(leader: int, exited: asyncio.Event, grace: float) -> None:
    try:
        _signal_group(leader, signal.SIGTERM)
        await _wait(exited, grace)
    finally:
        _signal_group(leader, signal.SIGKILL)
    await _wait(exited, grace)


def _signal_group(leader: int, number: signal.Signals) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
