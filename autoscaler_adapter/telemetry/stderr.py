"""Writing the log to standard error. A pipe that nobody reads must not block a replica."""

import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_MAX_WAITING_LINES = 10_000
_FLUSH_TIMEOUT = 2.0


class _Stderr:
    """It writes at once, as a command wants, except inside `without_blocking`."""

    def __init__(self) -> None:
        self._waiting: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._dropped: Callable[[], None] | None = None

    def write(self, line: str) -> None:
        if (dropped := self._dropped) is None:
            print(line, end="", file=sys.stderr, flush=True)
        elif self._waiting.qsize() < _MAX_WAITING_LINES:
            self._waiting.put(line)
        else:
            dropped()

    def flush(self) -> None:
        """Loggers call this after each line, and must not wait."""

    @contextmanager
    def without_blocking(self, dropped: Callable[[], None]) -> Iterator[None]:
        """Have a thread write the lines, and call `dropped` for each that is lost."""
        writer = threading.Thread(target=self._drain, args=[dropped], name="log", daemon=True)
        writer.start()
        self._dropped = dropped
        try:
            yield
        finally:
            self._waiting.put(None)
            left = sys.maxsize
            while writer.is_alive() and self._waiting.qsize() < left:  # somebody still reads
                left = self._waiting.qsize()
                writer.join(_FLUSH_TIMEOUT)
            if not writer.is_alive():
                self._dropped = None

    def _drain(self, dropped: Callable[[], None]) -> None:
        while (line := self._waiting.get()) is not None:
            data = line.encode(errors="backslashreplace")
            try:
                while data:  # not through sys.stderr, whose lock Python needs in order to exit
                    data = data[os.write(2, data) :]
            except OSError:
                dropped()


STDERR = _Stderr()
