"""Callers go before the leader's writes. None of this is needed for safety, only for speed."""

import asyncio
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pymongo import WriteConcern

from autoscaler_adapter.core.model.errors import UnavailableError
from autoscaler_adapter.store.database import Database
from autoscaler_adapter.store.errors import within

# Several times the CPU that one pool's step takes. A limit, or callers could stop the reconciler.
_LONGEST_STEP_ASIDE = 0.04
# Time to load a pool and commit it. A caller that needs longer asks again.
_PAUSE = 0.3


class LocalPrecedence:
    """A write takes a dozen turns of the event loop, which a busy reconciler would make long."""

    def __init__(self) -> None:
        self._callers = 0
        self._no_callers = asyncio.Event()
        self._line = asyncio.Lock()

    @contextmanager
    def calling(self) -> Iterator[None]:
        self._callers += 1
        self._no_callers.clear()
        try:
            yield
        finally:
            self._callers -= 1
            if not self._callers:
                self._no_callers.set()

    async def step_aside(self) -> None:
        """Let one pool through in each turn of the loop, and far fewer while a caller writes."""
        async with self._line:
            await asyncio.sleep(0)
            if self._callers:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_LONGEST_STEP_ASIDE):
                        await self._no_callers.wait()


class RemotePrecedence:
    """A caller on another replica would lose every race for a pool that is written nonstop."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._paused_until: dict[str, float] = {}

    async def ask(self, pool: str) -> None:
        requests = self._database.precedence.with_options(write_concern=WriteConcern(1))
        request = {"pool": pool, "nonce": secrets.token_hex(8)}  # so that each one is a change
        with suppress(UnavailableError), within(_PAUSE):
            await requests.replace_one({"_id": self._database.cluster}, request, upsert=True)

    def asked(self, pool: str) -> None:
        """The change stream has brought a request."""
        self._paused_until[pool] = time.monotonic() + _PAUSE

    async def step_aside(self, pool: str) -> None:
        while paused_until := self._paused_until.pop(pool, None):
            await asyncio.sleep(paused_until - time.monotonic())
