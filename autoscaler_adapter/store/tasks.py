"""Work that must not be cancelled half-way: a transaction goes on even if nobody awaits it."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from autoscaler_adapter.core.model.errors import AdapterError
from autoscaler_adapter.telemetry import log

_T = TypeVar("_T")


class Tasks:
    """Tasks that outlive whoever waits for them, and are drained at shutdown."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._finished)
        return task

    async def drain(self, timeout: float | None = None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while self._running:
                    await asyncio.wait(self._running)

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, AdapterError):
            log.error("a store task crashed", exc_info=error)
