"""Keeps the snapshot current: a change stream for speed, and a periodic sweep to be sure."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from autoscaler_adapter.core.model.errors import UnavailableError
from autoscaler_adapter.store.cache import Cache
from autoscaler_adapter.store.database import TIMEOUT, Database, within
from autoscaler_adapter.store.schema.codec import Document
from autoscaler_adapter.telemetry import log
from autoscaler_adapter.util.backoff import Backoff

_BACKOFF = Backoff(first=0.1, longest=2)
_SWEEP_EVERY = 10.0
_FIRST_LOAD_TIMEOUT = 120.0
_POLL_TIMEOUT = 3.0


async def follow(database: Database, cache: Cache, lease_freed: Callable[[], None]) -> None:
    """Run until cancelled. After an error or an edit by hand, start over from a full load."""
    failures, told = 0, ""

    def in_touch() -> None:
        nonlocal failures
        if failures:
            log.info("MongoDB is back")
        failures, cache.in_touch = 0, True

    while True:
        try:
            await database.require_transactions()
            await database.create_indexes()
            await _follow_stream(database, cache, in_touch, lease_freed)
        except UnavailableError as error:
            cache.in_touch = False
            if not failures or (not cache.loaded.is_set() and str(error) != told):
                log.warning("lost touch with MongoDB; retrying", cause=error)
            failures, told = failures + 1, str(error)
        await asyncio.sleep(_BACKOFF.delay(failures + 1))


async def _follow_stream(
    database: Database,
    cache: Cache,
    loaded: Callable[[], None],
    lease_freed: Callable[[], None],
) -> None:
    stream = database.root.watch(_pipeline(database), max_await_time_ms=1000)
    try:
        with within(TIMEOUT):
            await stream.__aenter__()  # opened first, so that nothing after the load is missed
        await cache.sync(_FIRST_LOAD_TIMEOUT, everything=True)
        loaded()
        swept_at = time.monotonic()
        while True:
            with within(_POLL_TIMEOUT):
                event = await stream.try_next()
            if time.monotonic() - swept_at > _SWEEP_EVERY:
                await cache.sync(TIMEOUT)
                swept_at = time.monotonic()
            if event is None:
                continue
            if event.get("collection") == "leases":
                lease_freed()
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
        {"operationType": {"$in": ["drop", "rename", "dropDatabase", "invalidate"]}},
    ]
    fields = {
        "byHand": {"$eq": [{"$type": "$txnNumber"}, "missing"]},  # we write in transactions
        "collection": "$ns.coll",
        "key": "$documentKey._id",
        "stamp": "$fullDocument.stamp",
    }
    # A match on txnNumber itself would be run on the oplog, where any retryable write has one.
    news = [{"byHand": True}, {"collection": {"$ne": "machines"}}]
    return [{"$match": {"$or": wanted}}, {"$project": fields}, {"$match": {"$or": news}}]
