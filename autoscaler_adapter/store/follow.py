"""Keeps the snapshot current: a change stream for speed, and a periodic sweep to be sure."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from autoscaler_adapter.core.model.errors import AdapterError, UnavailableError
from autoscaler_adapter.store.cache import Cache
from autoscaler_adapter.store.database import TIMEOUT, Database
from autoscaler_adapter.store.errors import MongoFailingError, within
from autoscaler_adapter.store.precedence import RemotePrecedence
from autoscaler_adapter.store.schema.codec import Document
from autoscaler_adapter.telemetry import log
from autoscaler_adapter.util.backoff import Backoff

_BACKOFF = Backoff(first=0.1, longest=2)
_RECONNECT_AFTER = 2  # failures in a row
_SWEEP_EVERY = 10.0
_FIRST_LOAD_TIMEOUT = 120.0
_POLL_TIMEOUT = 3.0
# A MongoDB that is installed along with us has to be pulled, elect a primary, and make our user.
_STARTING_FOR = 5 * 60.0


class Follower:
    def __init__(
        self,
        database: Database,
        cache: Cache,
        precedence: RemotePrecedence,
        current_uri: Callable[[], str],
    ) -> None:
        self._precedence = precedence
        self._database, self._cache, self._current_uri = database, cache, current_uri
        self._failures = 0
        self._index_error = ""
        self._patient_until = time.monotonic() + _STARTING_FOR
        self._first_wait: tuple[str, bool] | None = None  # as last logged
        self.trouble: UnavailableError | None = UnavailableError("MongoDB has not answered yet")
        self.lease_freed = asyncio.Event()

    async def run(self) -> None:
        """Until cancelled. After an error or an edit by hand, start over from a full load."""
        while True:
            try:
                if self._failures < _RECONNECT_AFTER:
                    await self._database.require_transactions()
                else:
                    await self._database.reconnect(await asyncio.to_thread(self._current_uri))
                await self._follow_stream()
            except UnavailableError as error:
                self._lost_touch(error)
            except AdapterError as error:
                if not self._cache.loaded.is_set():
                    raise  # a mistake in the setup, which is best reported by failing to start
                self._lost_touch(UnavailableError(error.cause, error.hint))
            await asyncio.sleep(_BACKOFF.delay(self._failures + 1))

    def _lost_touch(self, error: UnavailableError) -> None:
        # A plain outage is logged once, however its wording varies.
        telling = isinstance(error, MongoFailingError) and str(error) != str(self.trouble)
        if not self._cache.loaded.is_set():
            self._log_first_wait(error)
        elif telling or not self._failures:
            log.warning("lost touch with MongoDB; retrying", cause=error)
        self._failures, self.trouble = self._failures + 1, error

    def _log_first_wait(self, error: UnavailableError) -> None:
        overdue = time.monotonic() > self._patient_until
        if self._first_wait == (str(error), overdue):
            return
        self._first_wait = str(error), overdue
        if overdue:
            log.warning("MongoDB is still not ready; retrying", cause=error)
        else:
            log.info("waiting for MongoDB", cause=error)

    async def _create_indexes(self) -> None:
        """A missing index only slows things down, so reads go on if MongoDB cannot build it."""
        try:
            await self._database.create_indexes()
        except MongoFailingError as error:
            if str(error) != self._index_error:
                log.warning("cannot create MongoDB's indexes; retrying", cause=error)
            self._index_error = str(error)

    async def _follow_stream(self) -> None:
        cache = self._cache
        await self._create_indexes()
        stream = self._database.root.watch(_pipeline(self._database), max_await_time_ms=1000)
        try:
            with within(TIMEOUT):
                await stream.__aenter__()  # opened first, so that nothing after the load is missed
            had_it = cache.loaded.is_set()
            await cache.sync(_FIRST_LOAD_TIMEOUT, everything=True)
            if self._failures and had_it:
                log.info("MongoDB is back")
            self._failures, self.trouble = 0, None
            swept_at = time.monotonic()
            while True:
                with within(_POLL_TIMEOUT):
                    event = await stream.try_next()
                if time.monotonic() - swept_at > _SWEEP_EVERY:
                    await cache.sync(TIMEOUT)
                    await self._create_indexes()
                    swept_at = time.monotonic()
                if event is None:
                    continue
                if event.get("collection") == "leases":
                    self.lease_freed.set()
                elif event.get("collection") == "precedence":
                    self._precedence.asked(str(event.get("pool")))
                elif not event["byHand"]:
                    name = event["key"].partition("/")[2]
                    if event.get("stamp") not in cache.get(name).stamps:
                        cache.catch_up(name, event.get("stamp"))
                else:
                    return  # a drop, a restore or an edit by hand
        finally:
            # This also wakes a thread that still waits for an event, and would hold up the exit.
            with suppress(UnavailableError), within(1):
                await stream.close()


def _pipeline(database: Database) -> list[Document]:
    ours = {"documentKey._id": database.keys}
    released = {"documentKey._id": database.cluster, "updateDescription.updatedFields.token": ""}
    wanted = [
        {"ns.coll": "pools", **ours},
        {"ns.coll": "machines", **ours},
        {"ns.coll": "machines", "fullDocument.cluster": database.cluster},
        {"ns.coll": "leases", **released},
        {"ns.coll": "precedence", "documentKey._id": database.cluster},
        {"operationType": {"$in": ["drop", "rename", "dropDatabase", "invalidate"]}},
    ]
    fields = {
        "byHand": {"$eq": [{"$type": "$txnNumber"}, "missing"]},  # we write in transactions
        "collection": "$ns.coll",
        "key": "$documentKey._id",
        "stamp": "$fullDocument.stamp",
        "pool": "$fullDocument.pool",
    }
    # A match on txnNumber itself would be run on the oplog, where any retryable write has one.
    news = [{"byHand": True}, {"collection": {"$ne": "machines"}}]
    return [{"$match": {"$or": wanted}}, {"$project": fields}, {"$match": {"$or": news}}]
