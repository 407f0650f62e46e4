"""Keeping the snapshot current without being asked. Events only make it faster."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

import structlog

from autoscaler_adapter.core.backoff import Backoff
from autoscaler_adapter.core.faults import UnavailableError
from autoscaler_adapter.store.database import TIMEOUT, Database, Document, within
from autoscaler_adapter.store.snapshot import Snapshot

_BACKOFF = Backoff(first=0.1, longest=2)
_SWEEP_EVERY = 10.0
_FIRST_LOAD_TIMEOUT = 120.0
_POLL_TIMEOUT = 3.0

log = structlog.get_logger()


async def follow(database: Database, snapshot: Snapshot, lease_freed: Callable[[], None]) -> None:
    """Run until cancelled. After any surprise, start over from a full load."""
    failures = 0
    while True:
        try:
            await database.require_transactions()
            await database.create_indexes()
            if failures:
                log.info("MongoDB is back")
            failures = 0
            await _follow_stream(database, snapshot, lease_freed)
        except UnavailableError as error:
            if not failures:
                log.warning("lost touch with MongoDB; retrying", cause=error)
            failures += 1
        await asyncio.sleep(_BACKOFF.delay(failures + 1))


async def _follow_stream(
    database: Database, snapshot: Snapshot, lease_freed: Callable[[], None]
) -> None:
    stream = database.root.watch(_pipeline(database), max_await_time_ms=1000)
    try:
        with within(TIMEOUT):
            await stream.__aenter__()  # opened first, so that nothing after the load is missed
        await snapshot.sync(_FIRST_LOAD_TIMEOUT, everything=True)
        swept_at = time.monotonic()
        while True:
            with within(_POLL_TIMEOUT):
                event = await stream.try_next()
            if time.monotonic() - swept_at > _SWEEP_EVERY:
                await snapshot.sync(TIMEOUT)
                swept_at = time.monotonic()
            if event is None:
                continue
            if event.get("collection") == "leases":
                lease_freed()
            elif "txnNumber" in event:
                name = event["key"].partition("/")[2]
                if event.get("stamp") not in snapshot.get(name).stamps:
                    snapshot.catch_up(name, event.get("stamp"))
            else:
                return  # a drop, a restore or an edit by hand
    finally:
        # After a cancellation a thread may still be reading it, and closing the client ends it.
        task = asyncio.current_task()
        if task and not task.cancelling():
            with suppress(UnavailableError), within(1):
                await stream.close()


def _pipeline(database: Database) -> list[Document]:
    ours = {"documentKey._id": database.keys}
    by_hand = {"txnNumber": {"$exists": False}}
    released = {"documentKey._id": database.cluster, "updateDescription.updatedFields.token": ""}
    wanted = [
        {"ns.coll": "pools", **ours},
        {"ns.coll": "machines", **by_hand, **ours},
        {"ns.coll": "machines", **by_hand, "fullDocument.cluster": database.cluster},
        {"ns.coll": "leases", **released},
        {"operationType": {"$in": ["drop", "rename", "dropDatabase", "invalidate"]}},
    ]
    fields = {
        "txnNumber": True,
        "collection": "$ns.coll",
        "key": "$documentKey._id",
        "stamp": "$fullDocument.stamp",
    }
    return [{"$match": {"$or": wanted}}, {"$project": fields}]
