"""A replica's report on itself, which `status` reads."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from autoscaler_adapter.core.model.conditions import Condition
from autoscaler_adapter.core.model.errors import UnavailableError
from autoscaler_adapter.core.model.replica import Replica
from autoscaler_adapter.reconcile.waiting import wait_for
from autoscaler_adapter.store import Store

_PERIOD = 10.0


class Heartbeat:
    def __init__(self, store: Store, name: str) -> None:
        self._store = store
        self._news = asyncio.Event()
        self._conditions: dict[str, Sequence[Condition]] = {}
        self._ends: dict[str, float] = {}
        self.replica = Replica(name, started_at=time.time(), alive_until=0.0)

    def refreshed(self) -> None:
        """The autoscaler has called. Only the first call after a pause is stored at once."""
        now = time.time()
        if now - (self.replica.last_refresh_at or 0.0) > 2 * _PERIOD:
            self._news.set()
        self.replica = replace(self.replica, last_refresh_at=now)

    def show(
        self, source: str, conditions: Sequence[Condition], end_at: float | None = None
    ) -> None:
        """Replace the conditions that `source` gave, and the time when its certificates expire."""
        self._conditions[source] = conditions
        if end_at is not None:
            self._ends[source] = end_at
        shown = tuple(c for given in self._conditions.values() for c in given)
        if shown != self.replica.conditions:
            self._news.set()
        earliest = min(self._ends.values(), default=None)
        self.replica = replace(self.replica, conditions=shown, certificates_end_at=earliest)

    async def run(self) -> None:
        await self._store.loaded.wait()
        try:
            while True:
                await self._report(alive_for=3 * _PERIOD, timeout=_PERIOD / 2)
                await wait_for(self._news, _PERIOD)
        finally:
            await self._report(alive_for=0, timeout=1)

    async def _report(self, alive_for: float, timeout: float) -> None:
        with suppress(UnavailableError):
            replica = replace(self.replica, alive_until=time.time() + alive_for)
            await self._store.report(replica, timeout)
