"""Sleeping that an event cuts short."""

import asyncio
from contextlib import suppress

# uvloop's timers may fire this much too early, and the sleeper would then spin until it is time.
_TIMER_RESOLUTION = 0.001


async def nap(event: asyncio.Event, seconds: float) -> None:
    """Return when `event` is set or the time is up, and clear it."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds + _TIMER_RESOLUTION):
            await event.wait()
    event.clear()
