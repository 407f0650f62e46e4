"""The one transaction that writes a pool, its machines, its checksums and its history."""

from collections.abc import Sequence
from dataclasses import dataclass

from pymongo import DeleteMany, ReplaceOne
from pymongo.errors import DuplicateKeyError

from autoscaler_adapter.core.model.history import Step
from autoscaler_adapter.core.model.pool import Pool
from autoscaler_adapter.store import history
from autoscaler_adapter.store.database import Database, Session
from autoscaler_adapter.store.schema.codec import Document, stored_at
from autoscaler_adapter.store.schema.pool import MACHINE, TOMBSTONE, Head, head_of, pool_document


class StaleError(Exception):
    """The stored pool is not the one that the decisions were made on."""


@dataclass(frozen=True, slots=True)
class Commit:
    id: str
    expected: Head | None  # None: there is no such pool yet
    pool: Pool  # as the steps leave it
    steps: Sequence[Step]

    @property
    def moves(self) -> bool:
        """Whether the pool gets a new revision. Refusals and notes go to history alone."""
        return self.pool.stamps[:1] == (self.id,)

    @property
    def erases(self) -> bool:
        effects = [step.change for step in self.steps if step.change.has_effect]
        return bool(effects) and effects[-1].erases


async def write(database: Database, session: Session, commit: Commit) -> None:
    await _write_pool(database, session, commit)
    await _write_machines(database, session, commit)
    if commit.steps:
        entries = [step.entry for step in commit.steps]
        await history.append(database, session, commit.pool, entries, commit.id)


async def _write_pool(database: Database, session: Session, commit: Commit) -> None:
    """Every writer changes this document, so of two that start from one state, one fails."""
    pools, key = database.pools, {"_id": database.key(commit.pool.name)}
    if not commit.moves:
        stored = await pools.find_one(key, ["revision", "stamp"], session=session)
        if (head_of(stored) if stored else None) != commit.expected:
            raise StaleError
        return
    document = key | pool_document(database.cluster, commit.pool)
    if commit.expected is None:
        try:
            await pools.insert_one(document, session=session)
        except DuplicateKeyError:
            raise StaleError from None
    else:
        revision, stamp = commit.expected
        unchanged = key | {"revision": {"$eq": revision}, "stamp": {"$eq": stamp}}
        if not (await pools.replace_one(unchanged, document, session=session)).matched_count:
            raise StaleError
    if commit.erases:
        await pools.delete_one(key, session=session)


async def _write_machines(database: Database, session: Session, commit: Commit) -> None:
    pool, changes = commit.pool, [step.change for step in commit.steps]
    scope = {"cluster": database.cluster, "pool": pool.name}

    def upsert(document: Document, **more: object) -> ReplaceOne[Document]:
        whole = {**scope, "revision": pool.revision, "providerID": "", **document, **more}
        return ReplaceOne({"_id": database.key(pool.name, document["name"])}, whole, upsert=True)

    removed = [tombstone for change in changes for tombstone in change.removed]
    put = dict.fromkeys(machine.name for change in changes for machine in change.put)
    live = [pool.machines.by_name[name] for name in put if name in pool.machines.by_name]

    writes: list[DeleteMany | ReplaceOne[Document]] = []
    if any(change.rewrite for change in changes):
        writes.append(DeleteMany(scope))
    elif removed:
        keys = [database.key(pool.name, tombstone.name) for tombstone in removed]
        writes.append(DeleteMany({"_id": {"$in": keys}}))
    writes += map(upsert, map(MACHINE.document, live))
    if writes:
        await database.machines.bulk_write(writes, session=session)
    if commit.erases:
        await database.tombstones.delete_many(scope, session=session)
    elif removed:
        tombstones = [upsert(TOMBSTONE.document(t), storedAt=stored_at(t.at)) for t in removed]
        await database.tombstones.bulk_write(tombstones, session=session)
