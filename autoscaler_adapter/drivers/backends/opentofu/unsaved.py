"""A state that an apply could not save. Until it is pushed, the backend's state is out of date."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from autoscaler_adapter.drivers import DriverError, ErrorKind
from autoscaler_adapter.drivers.backends.opentofu import logs

_NAME = "errored.tfstate"


class UnsavedState:
    """The program leaves it in the module's folder, where another pool's may overwrite it, or
    prints it if that folder is read-only. So each pool keeps a copy of its own.
    """

    def __init__(self, module: Path, home: Path, workspace: str) -> None:
        self._original, self._copy, self._workspace = module / _NAME, home / _NAME, workspace
        self._lineage = None  # of the pool's state: an id that stays the same in every version

    def keep(self, log: bytes) -> DriverError | None:
        """If this apply did not save its state, copy that, and return the error to raise."""
        cause = logs.save_failure(log)
        if cause is None:
            return None
        state = logs.dumped_state(log) or self._own_original() or b""
        self._copy.touch(mode=0o600)
        self._copy.write_bytes(state)
        return self._error(cause)

    def require_none(self, pulled: bytes) -> None:
        """Raises while one is left. One that has been pushed is removed."""
        if not (self._original.is_file() or self._copy.is_file()):
            self._lineage = self._lineage or _parse(pulled).get("lineage")
            return
        state = _parse(pulled)
        self._lineage = state.get("lineage")
        for file in self._files():
            resources = _parse(_read(file)).get("resources")  # None if it is encrypted
            if resources is not None and resources == state.get("resources"):
                file.unlink(missing_ok=True)
        if self._files():
            raise self._error()

    def _own_original(self) -> bytes | None:
        """The file in the module's folder, unless it is surely another pool's."""
        state = _read(self._original)
        lineage = _parse(state).get("lineage")
        return None if lineage and self._lineage and lineage != self._lineage else state

    def _files(self) -> list[Path]:
        files = [self._copy] if self._copy.is_file() else []
        return files if self._own_original() is None else [*files, self._original]

    def _error(self, cause: str = "") -> DriverError:
        files = self._files()
        remove = f"remove {' and '.join(map(str, files))}"
        if whole := [file for file in files if _parse(_read(file))]:
            # A pool that has no state yet cannot tell its file from another pool's.
            workspace = self._workspace if self._lineage else "ITS_WORKSPACE"
            push = f"TF_WORKSPACE={workspace} tofu state push {whole[0]}"
            hint = f"run `{push}` in the module's folder, or repair the state yourself and {remove}"
        else:
            hint = f"no copy is left, so import or destroy what that apply made, and {remove}"
        # The cause goes last, since a long message is cut.
        hint += f" ({cause})" if cause else ""
        return DriverError(ErrorKind.TRANSIENT, "an apply could not save its state", hint)


def _read(file: Path) -> bytes | None:
    with suppress(FileNotFoundError, IsADirectoryError):
        return file.read_bytes()
    return None


def _parse(state: bytes | None) -> dict[str, Any]:
    with suppress(ValueError, TypeError):
        return dict(json.loads(state or b""))
    return {}
