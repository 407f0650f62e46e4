"""Switching a host with the user's programs, such as ipmitool."""

from collections.abc import Sequence
from pathlib import Path

from autoscaler_adapter.drivers import DriverError, ErrorKind, run_program
from autoscaler_adapter.drivers.backends.power.settings import CommandSettings
from autoscaler_adapter.drivers.backends.power.switch import Action, Power

_WORDS = {b"on": Power.ON, b"off": Power.OFF}
_MAX_OUTPUT = 64 * 2**10


class Commands:
    def __init__(self, settings: CommandSettings, folder: Path) -> None:
        self._settings, self._folder = settings, folder

    async def read(self) -> Power:
        """No exit status means off, since a controller that is away makes a program fail too."""
        words = (await self._run("status", self._settings.status)).lower().split()
        if not words or words[-1] not in _WORDS:
            raise DriverError(ErrorKind.INVALID, "the last word of status is neither on nor off")
        return _WORDS[words[-1]]

    async def send(self, action: Action) -> None:
        if action is Action.ON:
            await self._run("on", self._settings.on)
        elif action is Action.FORCE_OFF and self._settings.force_off:
            await self._run("forceOff", self._settings.force_off)
        else:
            await self._run("off", self._settings.off)

    async def _run(self, key: str, command: Sequence[str]) -> bytes:
        program, *arguments = command
        result = await run_program(
            [str(self._folder / program) if "/" in program else program, *arguments],
            cwd=self._folder,
            env=self._settings.env,
            max_output=_MAX_OUTPUT,
            grace=1,
        )
        if result.status:
            how = "got signal" if result.status < 0 else "exited with"
            said = f" ({result.stderr})" if result.stderr else ""
            raise DriverError(ErrorKind.TRANSIENT, f"{key} {how} {abs(result.status)}{said}")
        return b"" if result.overflowed else result.stdout
