"""Storing and finding history entries."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

from pymongo import InsertOne, UpdateOne

from autoscaler_adapter.core.model.history import Entry, Outcome
from autoscaler_adapter.core.model.machine import parse_pending_id
from autoscaler_adapter.core.model.pool import Pool
from autoscaler_adapter.store.database import TIMEOUT, Database, Document, Session, within
from autoscaler_adapter.store.schema import ENTRIES, stored_at
from autoscaler_adapter.telemetry import redact


def append(
    database: Database, session: Session, pool: Pool, entries: Sequence[Entry], commit: str
) -> None:
    """Entries that changed nothing are folded, for as long as the pool's totals stay the same."""
    writes: list[InsertOne[Document] | UpdateOne] = []
    applied = 0
    for order, (entry, document) in enumerate(zip(entries, ENTRIES.encode(entries), strict=True)):
        document |= {"cluster": database.cluster, "revision": pool.revision, "order": order}
        document["detail"] = redact(entry.detail)  # a refusal quotes its request
        document["storedAt"] = stored_at(entry.at)
        if entry.outcome is Outcome.APPLIED:
            writes.append(InsertOne({"_id": f"{commit}.{applied}", **document}))
            applied += 1
        else:
            alike = f"{database.cluster} {replace(entry, at=0)}"
            fold = {"_id": hashlib.sha256(alike.encode()).hexdigest()}
            writes.append(UpdateOne(fold, {"$set": document, "$inc": {"repeats": 1}}, upsert=True))
    database.blocking.history.bulk_write(writes, session=session)


def committed(database: Database, session: Session, commits: Sequence[str]) -> str | None:
    """Which of these commits took place. At most one can have."""
    first_entries = [f"{commit}.0" for commit in commits]
    found = database.blocking.history.find_one({"_id": {"$in": first_entries}}, [], session=session)
    return found["_id"].removesuffix(".0") if found else None


async def search(
    database: Database, pool: str | None, machine: str | None, since: float | None, limit: int
) -> list[Entry]:
    query: Document = {"cluster": database.cluster}
    if pool is not None:
        query["pool"] = pool
    with within(TIMEOUT):
        if machine is not None:
            query["machines.name"] = {"$in": await _names_of(database, query, machine)}
        if since is not None:
            query["storedAt"] = {"$gte": stored_at(max(since, 0))}
        newest_first = [("storedAt", -1), ("revision", -1), ("order", -1)]
        found = await database.history.find(query).sort(newest_first).limit(limit).to_list(None)
    return ENTRIES.decode(found[::-1])


async def _names_of(database: Database, scope: Document, alias: str) -> list[str]:
    """Our names for a machine. Its early entries know no providerID, so they are found by name."""
    if pending := parse_pending_id(alias):
        return [pending[1]]
    known_as = {"$or": [{"machines.providerID": alias}, {"machines.backendName": alias}]}
    pipeline: list[Document] = [
        {"$match": scope | known_as},
        {"$unwind": "$machines"},
        {"$match": known_as},
        {"$group": {"_id": "$machines.name"}},
    ]
    return [
        alias,
        *(row["_id"] for row in await database.history.aggregate(pipeline).to_list(None)),
    ]
