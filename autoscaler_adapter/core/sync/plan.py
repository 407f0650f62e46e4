"""Which driver calls are due, and what their outcomes mean."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from itertools import islice

from autoscaler_adapter.core.model.change import ChangeBuilder
from autoscaler_adapter.core.model.errors import Fault
from autoscaler_adapter.core.model.listing import Listed, Listing
from autoscaler_adapter.core.model.machine import Machine, Phase
from autoscaler_adapter.core.model.pool import Change, GroupWrite, Pool
from autoscaler_adapter.core.model.spec import PoolSpec
from autoscaler_adapter.core.sync import group_writes
from autoscaler_adapter.util.backoff import BACKEND_CALL, NO_RETRY, Backoff, Retry

_LISTING_GAP = 0.25
_GRID_STEPS = 10
# A size is written against the size just read, since others may be changing it too.
_FRESH_FOR = 1.0


class Verb(StrEnum):
    CREATE = "create"
    DELETE = "delete"
    REMOVE = "remove"
    RESIZE = "resize"


@dataclass(frozen=True, slots=True)
class Call:
    """A write to a backend: for one machine, or else to a group."""

    verb: Verb
    name: str = ""
    provider_id: str = ""
    write: GroupWrite | None = None
    members: tuple[Listed, ...] = ()  # to remove


@dataclass(frozen=True, slots=True)
class Progress:
    """What a leader knows of a pool besides its stored state. Losing it costs only time."""

    listing: Listing | None = None  # the latest, if it succeeded and is stored
    listed_at: float = 0.0
    list_retry: Retry = NO_RETRY
    busy: frozenset[str] = frozenset()  # machines with a call in flight; "" is the group
    retries: Mapping[tuple[Verb, str], Retry] = field(default_factory=dict)
    wrote_at: float = 0.0

    def begun(self, calls: list[Call]) -> "Progress":
        return replace(self, busy=self.busy.union(call.name for call in calls))

    def ended(self, call: Call, now: float, *, failed: bool, wait: float = 0.0) -> "Progress":
        key = (call.verb, call.name)
        retries = dict(self.retries)
        # A delete that succeeds may have to be repeated too, so it backs off either way.
        if failed or call.verb is Verb.DELETE:
            retries[key] = retries.get(key, NO_RETRY).after_failure(BACKEND_CALL, now, wait)
        else:
            retries.pop(key, None)
        return replace(self, busy=self.busy - {call.name}, retries=retries, wrote_at=now)

    def listed(self, listing: Listing, pool: Pool, now: float) -> "Progress":
        known = pool.machines.by_name
        retries = {key: r for key, r in self.retries.items() if not key[1] or key[1] in known}
        return replace(self, listing=listing, listed_at=now, list_retry=NO_RETRY, retries=retries)

    def not_listed(self, now: float, interval: float, wait: float = 0.0) -> "Progress":
        backoff = Backoff(BACKEND_CALL.first, min(interval, BACKEND_CALL.longest))
        retry = self.list_retry.after_failure(backoff, now, wait)
        return replace(self, listing=None, list_retry=retry)

    def allows(self, verb: Verb, name: str, now: float) -> bool:
        """A call is repeated only after its backoff, and after listing again."""
        if self.listing is None or name in self.busy:
            return False
        retry = self.retries.get((verb, name))
        return not retry or (retry.not_before <= now and retry.failed_at < self.listing.begun_at)


def due_calls(pool: Pool, spec: PoolSpec, progress: Progress, now: float, slots: int) -> list[Call]:
    """The calls to start now, so that at most `slots` are in flight."""
    listing = progress.listing
    if listing is None or not pool.status.listed or pool.paused(spec):
        return []
    if listing.group is None:
        free = max(0, slots - len(progress.busy))
        return list(islice(_machine_calls(pool, progress, now), free))
    fresh = listing.begun_at > progress.wrote_at and now - progress.listed_at <= _FRESH_FOR
    write = _group_write(pool, spec, progress, now) if fresh else None
    if write is None:
        return []
    ids = {pool.machines.by_name[name].provider_id for name in write.machines}
    members = tuple(member for member in listing.machines if member.provider_id in ids)
    return [Call(Verb.REMOVE if ids else Verb.RESIZE, write=write, members=members)]


def listing_due_at(
    pool: Pool, spec: PoolSpec, progress: Progress, now: float, interval: float
) -> float:
    """Soon after a write, then ever less often, until it is once an interval."""
    listing = progress.listing
    if listing is None:
        return progress.list_retry.not_before
    if listing.begun_at <= progress.wrote_at or _group_write(pool, spec, progress, now):
        gap = _LISTING_GAP
    elif any(pool.machines.unsettled):
        gap = max(_LISTING_GAP, progress.listed_at - progress.wrote_at)
    else:
        # On a grid, so that idle pools wake the process together and not one by one.
        step = interval / _GRID_STEPS
        return round(progress.listed_at / step) * step + interval
    return progress.listed_at + min(gap, interval)


def retry_due_at(pool: Pool, progress: Progress, now: float) -> float:
    """When the next backoff ends."""
    retries = (pool.status.raise_to_min, *progress.retries.values())
    return min((retry.not_before for retry in retries if retry.not_before > now), default=math.inf)


def _group_write(pool: Pool, spec: PoolSpec, progress: Progress, now: float) -> GroupWrite | None:
    if progress.listing is None or progress.listing.group is None:
        return None
    remove, resize = (progress.allows(verb, "", now) for verb in (Verb.REMOVE, Verb.RESIZE))
    return group_writes.next_write(
        pool, spec, progress.listing, now, may_remove=remove, may_resize=resize
    )


def _machine_calls(pool: Pool, progress: Progress, now: float) -> Iterator[Call]:
    for machine in pool.machines.unsettled:
        verb = _needs(machine)
        if verb and progress.allows(verb, machine.name, now):
            yield Call(verb, machine.name, machine.provider_id)


def _needs(machine: Machine) -> Verb | None:
    if machine.phase is Phase.DELETING:
        return Verb.DELETE if machine.deleted_at is None else None
    if machine.phase is Phase.FAILED or machine.missing_since is not None:
        return None
    return Verb.CREATE if machine.created_at is None else None


def call_begun(pool: Pool, now: float, *, spec: PoolSpec, call: Call) -> Change | None:
    """A group's write is stored before it is sent, so that the next leader waits for it too."""
    return group_writes.write_begun(pool, now, spec=spec, write=call.write) if call.write else None


def call_ended(
    pool: Pool, now: float, *, spec: PoolSpec, call: Call, fault: Fault | None
) -> Change | None:
    if call.write:
        return group_writes.write_ended(pool, now, spec=spec, write=call.write, fault=fault)
    machine = pool.machines.by_name.get(call.name)
    if machine is None or pool.corruption or _needs(machine) is not call.verb:
        return None
    builder = ChangeBuilder(pool, now)
    if fault is None and call.verb is Verb.CREATE:
        builder.put(replace(machine, created_at=now, error=None), "created")
    elif fault is None:
        builder.put(replace(machine, deleted_at=now), "deleted")
    elif fault.kind.passes or call.verb is Verb.DELETE:
        builder.put(machine.with_error(fault), f"{call.verb} will be retried ({fault})")
    else:
        builder.fail(machine, fault, spec)
    return builder.change("backend")
