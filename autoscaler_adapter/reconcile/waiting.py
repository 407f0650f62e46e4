"""Ways to wait on the event loop."""

import asyncio
from contextlib import suppress

# uvloop's timers may fire this much too early, and the sleeper would then spin until it is time.
_TIMER_RESOLUTION = 0.001


async def wait_for(event: asyncio.Event, seconds: float) -> None:
    """Return when `event` is set or the time is up, and clear it."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds + _TIMER_RESOLUTION):
            await event.wait()
    event.clear()


class Turnstile:
    """Lets one task through in each turn of the event loop, so that reads get in between."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()

    async def wait(self) -> None:
        async with self._lock:
            await asyncio.sleep(0)
