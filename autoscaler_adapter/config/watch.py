"""Noticing that files have changed, and that their writer has finished."""

import asyncio
import math
import time
from pathlib import Path

# Polled, since a watch on a file misses the swap of a symlink above it, which is how Kubernetes
# updates a mounted ConfigMap or Secret.
_POLL = 1.0


class Watch:
    """Make it before the files are first read, so that no change falls between the two."""

    def __init__(self, *paths: Path) -> None:
        self.paths = paths
        self._seen = self._look()
        self._asked = False

    def ask(self) -> None:
        """Have the files read again even if they look the same. Safe in a signal handler."""
        self._asked = True

    @property
    def moved(self) -> bool:
        """Whether they have changed since `settled` returned, which makes what was read stale."""
        return self._look() != self._seen

    async def settled(self, at_the_latest: float = math.inf) -> None:
        """Wait for a change, or for that many seconds, and then for a poll without a change."""
        due_at = time.monotonic() + at_the_latest
        last = self._seen
        while True:
            await asyncio.sleep(_POLL)
            before, last = last, self._look()
            if last == before and (last != self._seen or self._asked or time.monotonic() > due_at):
                self._seen, self._asked = last, False
                return

    def _look(self) -> list[object]:
        return [_version(path) for path in self.paths]


def _version(path: Path) -> object:
    try:
        status = path.stat()
    except OSError as error:
        return error.errno
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
