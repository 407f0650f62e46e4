"""Sleeping that an event cuts short."""

import asyncio
from contextlib import suppress


async def nap(event: asyncio.Event, seconds: float) -> None:
    """Return when `event` is set or the time is up, and clear it."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    event.clear()
