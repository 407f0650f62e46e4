"""Asking several hosts at once."""

import asyncio
from collections.abc import Coroutine, Iterable
from typing import TypeVar

_T = TypeVar("_T")


async def all_of(calls: Iterable[Coroutine[None, None, _T]]) -> list[_T]:
    """The results, in order. The first failure is raised, and cancels the other calls."""

    async def run() -> list[_T]:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(call) for call in calls]
        return [task.result() for task in tasks]

    try:
        # A TaskGroup that fails can leave its task marked as cancelled. Before Python 3.11.3,
        # that would turn the caller's next timeout into a cancellation.
        return await asyncio.create_task(run())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
