"""Running virsh against one host.

libvirt's library blocks for as long as a host hangs, and its Python binding needs a compiler.
virsh is a process, so it can be killed, and it takes every URI that operators already use.
"""

import asyncio
import os
import re
import shlex
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from autoscaler_adapter.drivers import DriverError, ErrorKind, run_program

_PASSED_ON = ("SSH_AUTH_SOCK", "XDG_RUNTIME_DIR", "XDG_CONFIG_HOME", "LIBVIRT_AUTH_FILE")
_SEPARATOR = uuid.uuid4().hex  # what no guest or volume is named
_MAX_OUTPUT = 32 * 2**20
_REFUSED_LOGIN = "permission denied|host key|authentication|certificate|private key"

# virsh shows no error codes. Its words only choose the kind: no step is skipped because of them.
_KINDS = (
    (
        rf"failed to connect.*({_REFUSED_LOGIN})|access denied|read only access",
        ErrorKind.AUTH,
        "check the adapter's credentials for this host",
    ),
    (r"failed to connect", ErrorKind.TRANSIENT, ""),
    (r"cannot allocate memory|no space left|not enough free space", ErrorKind.CAPACITY, ""),
    (
        r"storage pool not found|storage pool .* is not active",
        ErrorKind.INVALID,
        "check storagePool against `virsh pool-list`",
    ),
    (
        r"network not found|network .* is not active|cannot get interface MTU",
        ErrorKind.INVALID,
        "check network against `virsh net-list`, or bridge against `ip link`",
    ),
    (r"already exists with uuid|unsupported configuration|XML error", ErrorKind.INVALID, ""),
)


@dataclass(frozen=True, slots=True)
class Virsh:
    uri: str
    timeout: float
    cwd: Path

    async def run(self, *command: str) -> str:
        """One command's output."""
        [output] = await self.read(command)
        return output

    async def read(self, *commands: Sequence[str]) -> list[str]:
        """Each command's output, over one connection. virsh goes on past a command that fails."""
        if not shutil.which("virsh"):
            hint = "install the package libvirt-clients (Debian, Ubuntu) or libvirt-client (RHEL)"
            raise DriverError(ErrorKind.INVALID, "the libvirt driver needs virsh", hint)
        script = f"; echo {_SEPARATOR}; ".join(shlex.join(command) for command in commands)
        env = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        try:
            async with asyncio.timeout(self.timeout):
                result = await run_program(
                    ["virsh", "--quiet", "--connect", self.uri, script],
                    cwd=self.cwd,
                    env=env | {"LC_ALL": "C"},
                    max_output=_MAX_OUTPUT,
                )
        except TimeoutError:
            cause = f"{self.uri} did not answer `{commands[0][0]}` within {self.timeout:g}s"
            raise DriverError(ErrorKind.TRANSIENT, cause) from None
        outputs = re.split(f"{_SEPARATOR}\n?", result.stdout.decode(errors="replace"))
        # The exit status is that of the last command alone.
        if result.status or re.search("^error: ", result.stderr, re.MULTILINE):
            raise failure(self.uri, result.stderr or f"virsh ended with status {result.status}")
        if result.overflowed or len(outputs) != len(commands):
            raise DriverError(ErrorKind.TRANSIENT, f"{self.uri}: virsh's output cannot be read")
        return outputs


def failure(uri: str, stderr: str) -> DriverError:
    lines = (line.removeprefix("error: ").strip() for line in stderr.splitlines())
    said = ": ".join(dict.fromkeys(filter(None, lines)))
    said = re.sub(r" from /proc/\d+/fd/\d+", "", said)
    for pattern, kind, hint in _KINDS:
        if re.search(pattern, said, re.IGNORECASE):
            return DriverError(kind, f"{uri}: {said}", hint)
    return DriverError(ErrorKind.TRANSIENT, f"{uri}: {said}")


@contextmanager
def as_file(content: bytes) -> Iterator[str]:
    """A path that virsh can read. It is in memory, so a crash leaves no join token on a disk."""
    with os.fdopen(os.memfd_create("virsh"), "wb") as file:
        file.write(content)
        file.flush()
        yield f"/proc/{os.getpid()}/fd/{file.fileno()}"
