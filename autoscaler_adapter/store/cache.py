"""This replica's copy of every pool, and the ways in which it is brought up to date."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable

from autoscaler_adapter.core.model.errors import UnavailableError
from autoscaler_adapter.core.model.pool import Pool
from autoscaler_adapter.store.database import TIMEOUT, Database, Session
from autoscaler_adapter.store.errors import within
from autoscaler_adapter.store.schema.pool import Head, descends_from, head_of, read_pool
from autoscaler_adapter.store.tasks import Tasks

_WHOLE_LOADS_AT_ONCE = 4
_CATCH_UPS_AT_ONCE = 12  # they are small, and mostly wait for their commit
_BATCH = 5_000


class Cache:
    def __init__(self, database: Database, tasks: Tasks) -> None:
        self._database = database
        self._tasks = tasks
        self._whole_loads = asyncio.Semaphore(_WHOLE_LOADS_AT_ONCE)
        self._catch_ups = asyncio.Semaphore(_CATCH_UPS_AT_ONCE)
        self._not_begun: dict[tuple[str, bool], tuple[asyncio.Task[None], list[object]]] = {}
        self.pools: dict[str, Pool] = {}
        self.heads: dict[str, Head] = {}
        self.loaded = asyncio.Event()
        self.listeners: list[Callable[[str], None]] = []
        # Held to load or commit a pool, so that an older state never lands on a newer one.
        self.locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def get(self, name: str) -> Pool:
        return self.pools.get(name) or Pool(name)

    def publish(self, name: str, pool: Pool | None, head: Head | None) -> None:
        if pool:
            self.pools[name] = pool
        else:
            self.pools.pop(name, None)
        if head:
            self.heads[name] = head
        else:
            self.heads.pop(name, None)
        for listener in self.listeners:
            listener(name)

    async def sync(self, timeout: float, *, everything: bool = False) -> None:
        """Load each pool whose head differs from ours, even if it is older, as after a restore."""
        try:
            # PyMongo's own limit does not end the wait for one of Motor's threads.
            async with asyncio.timeout(timeout):
                await self._sync(min(timeout, TIMEOUT), everything or not self.loaded.is_set())
        except TimeoutError:
            raise UnavailableError("MongoDB did not answer in time") from None
        self.loaded.set()

    async def _sync(self, query_timeout: float, everything: bool) -> None:
        database = self._database
        with within(query_timeout):
            found = database.pools.find({"_id": database.keys}, ["revision", "stamp"])
            documents = await found.batch_size(_BATCH).to_list(None)
            heads = {d["_id"].partition("/")[2]: head_of(d) for d in documents}
            if everything:
                owners = await database.machines.distinct("pool", {"cluster": database.cluster})
                names = {*heads, *self.pools, *(name for name in owners if isinstance(name, str))}
            elif heads == self.heads:
                return
            else:
                names = {n for n in (*heads, *self.heads) if heads.get(n) != self.heads.get(n)}
        loads = [
            self.catch_up(name, heads.get(name, (None, None))[1], everything) for name in names
        ]
        await asyncio.gather(*map(asyncio.shield, loads))

    def catch_up(self, name: str, stamp: object, whole: bool = False) -> asyncio.Task[None]:
        """Load a pool, unless the commit with `stamp` turns out to be the latest known here."""
        if (name, whole) not in self._not_begun:
            self._not_begun[name, whole] = self._tasks.start(self._catch_up(name, whole)), []
        task, stamps = self._not_begun[name, whole]
        stamps.append(stamp)
        return task

    async def _catch_up(self, name: str, whole: bool) -> None:
        # The lock comes last, so that a write never waits for the loads of other pools.
        async with self._whole_loads if whole else self._catch_ups, self.locks[name]:
            _, stamps = self._not_begun.pop((name, whole))
            if whole or any(stamp not in self.get(name).stamps[:1] for stamp in stamps):
                await self.load(name, time.monotonic() + TIMEOUT, whole=whole)

    async def load(self, name: str, deadline: float, *, whole: bool = False) -> None:
        """Read what has changed, or else the whole pool. The caller holds the pool's lock."""
        base = None if whole else self.pools.get(name)
        async with self._database.transaction(deadline) as session:
            pool, head = await self._read(name, base, session)
        if base is None or pool is not base:
            self.publish(name, pool, head)

    async def _read(
        self, name: str, base: Pool | None, session: Session
    ) -> tuple[Pool | None, Head | None]:
        database = self._database
        document = await database.pools.find_one({"_id": database.key(name)}, session=session)
        head = head_of(document) if document else None

        async def on_top_of(pool: Pool, **only: object) -> Pool | None:
            scope = {"cluster": database.cluster, "pool": name, **only}
            machines, gone = [
                await records.find(scope, session=session, batch_size=_BATCH).to_list(None)
                for records in (database.machines, database.tombstones)
            ]
            return read_pool(pool, document, machines, gone) if document or machines else None

        if base and document:
            if head == self.heads.get(name):
                return base, head
            if not base.corruption and descends_from(document, base):
                caught_up = await on_top_of(base, revision={"$gt": base.revision})
                if caught_up and not caught_up.corruption:
                    return caught_up, head
        return await on_top_of(Pool(name)), head
