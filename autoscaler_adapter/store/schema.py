"""The stored format: core values as documents, and back.

Fields are named after those of the core's values, so renaming one there needs a migration here.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any, Generic, TypeVar

from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic.alias_generators import to_camel

from autoscaler_adapter.core.model.checksum import Checksums
from autoscaler_adapter.core.model.history import Entry
from autoscaler_adapter.core.model.machine import Machine, Tombstone
from autoscaler_adapter.core.model.pool import Corruption, Pool, PoolStatus
from autoscaler_adapter.core.model.replica import Replica
from autoscaler_adapter.core.sync.repair import find_corruption
from autoscaler_adapter.store.database import Document

SCHEMA_VERSION = 1

_T = TypeVar("_T")
_STORED_AS = {
    "provider_id": "providerID",
    "adopted": "takenIn",
    "status": "facts",
    "surge": "spares",
    "lost_to_drift": "shed",
    "cause": "message",
}


def _field_name(name: str) -> str:
    return _STORED_AS.get(name) or to_camel(name)


class Codec(Generic[_T]):
    def __init__(self, kind: type[_T]) -> None:
        config = ConfigDict(alias_generator=_field_name)
        self._adapter = TypeAdapter[list[_T]](list[kind], config=config)  # type: ignore[valid-type]

    def encode(self, values: Sequence[_T]) -> list[Document]:
        documents: list[Document] = self._adapter.dump_python(
            list(values), mode="json", by_alias=True, exclude_defaults=True
        )
        return documents

    def decode(self, documents: Sequence[Any]) -> list[_T]:
        """The documents that can be read. The caller decides what a missing one means."""
        try:
            return self._adapter.validate_python(documents)
        except ValidationError as error:
            unreadable = {problem["loc"][0] for problem in error.errors(include_input=False)}
            return self.decode([d for i, d in enumerate(documents) if i not in unreadable])


@dataclass(frozen=True, slots=True)
class _PoolRecord:
    revision: int
    stamp: str
    earlier_stamps: tuple[str, ...]
    desired_count: int
    ds_checksum: str
    cs_checksum: str
    digest: str
    status: PoolStatus


MACHINES = Codec(Machine)
GONE = Codec(Tombstone)
ENTRIES = Codec(Entry)
REPLICAS = Codec(Replica)
_POOLS = Codec(_PoolRecord)

Head = tuple[Any, Any]
"""A pool document's revision and stamp, exactly as stored. Every commit changes both."""


def head_of(document: Document) -> Head:
    return document.get("revision"), document.get("stamp")


def stored_at(seconds: float) -> datetime:
    """The one time that is stored as a date, for expiry and for people who query by hand."""
    return datetime.fromtimestamp(seconds, UTC)


def pool_document(cluster: str, pool: Pool) -> Document:
    checksums = pool.checksums
    record = _PoolRecord(
        pool.revision,
        pool.stamps[0],
        pool.stamps[1:],
        checksums.desired_count,
        checksums.ds_checksum,
        checksums.cs_checksum,
        checksums.digest,
        pool.status,
    )
    scope = {"cluster": cluster, "pool": pool.name, "schemaVersion": SCHEMA_VERSION}
    return scope | _POOLS.encode([record])[0]


def descends_from(document: Document, pool: Pool) -> bool:
    """Whether the stored pool is a few commits on from `pool`, with no restore between."""
    earlier = document.get("earlierStamps")
    return (
        not pool.corruption
        and isinstance(earlier, list)
        and any(s in earlier for s in pool.stamps[:1])
    )


def read_pool(
    base: Pool, document: Document | None, machine_docs: list[Document], gone_docs: list[Document]
) -> Pool:
    """`base` with the records that were written since. Damage is reported, never raised."""
    put, gone = MACHINES.decode(machine_docs), GONE.decode(gone_docs)
    unique = list({machine.name: machine for machine in put}.values())
    machines = base.machines.changed(unique, [g.name for g in gone])
    pool = replace(base, machines=machines, tombstones=base.tombstones.adding(gone))

    records = _POOLS.decode([document])
    corruption = None
    if records:
        record = records[0]
        stamps = (record.stamp, *record.earlier_stamps)
        pool = replace(pool, revision=record.revision, stamps=stamps, status=record.status)
        checksums = Checksums(
            record.desired_count, record.ds_checksum, record.cs_checksum, record.digest
        )
        corruption = find_corruption(checksums, machines)
        if len(unique) < len(machine_docs):
            corruption = Corruption("a machine's record is unreadable, or there twice", checksums)
    else:
        checksums = Checksums(0, "", "", "")
        corruption = Corruption("the pool's own record is missing or unreadable", checksums)
    version = document.get("schemaVersion") if document else None
    if isinstance(version, int) and version > SCHEMA_VERSION:
        cause = (
            f"a newer release stored it (schemaVersion {version}; this one reads {SCHEMA_VERSION})"
        )
        corruption = Corruption(cause, checksums, repairable=False)
    return replace(pool, corruption=corruption)
