"""The decisions that time and the config call for, with no news from the backend."""

from collections.abc import Container
from dataclasses import replace

from autoscaler_adapter.core.backoff import NO_RETRY
from autoscaler_adapter.core.conditions import conditions
from autoscaler_adapter.core.draft import Draft
from autoscaler_adapter.core.faults import Fault
from autoscaler_adapter.core.limits import MACHINES_PER_WRITE, MAX_RECORDS
from autoscaler_adapter.core.machine import Phase
from autoscaler_adapter.core.nodes import SIGHTING_LASTS
from autoscaler_adapter.core.pool import Change, Pool
from autoscaler_adapter.core.spec import PoolSpec

_LISTING_PATIENCE = 60.0


def review(pool: Pool, now: float, *, spec: PoolSpec, busy: Container[str]) -> Change | None:
    if pool.damage or not pool.facts.listed:
        return None
    draft = Draft(pool, now)
    for machine in pool.machines.unsettled:
        if machine.sighting and now - machine.sighting.at >= SIGHTING_LASTS:
            draft.put(replace(machine, sighting=None), "its Node is no longer seen")
    if not pool.paused(spec):
        if pool.facts.list_error:
            _fail_unbegun(draft, spec, pool.facts.list_error, busy)
        else:
            _keep_min(draft, spec)
    return draft.change("review")


def announce(pool: Pool, now: float, *, spec: PoolSpec | None) -> Change | None:
    """Tell history of the conditions that have come or gone."""
    if pool.damage:
        return None
    current = conditions(pool, spec, now)
    types = tuple(condition.type for condition in current)
    if types == pool.facts.announced:
        return None
    news = [str(condition) for condition in current if condition.type not in pool.facts.announced]
    news += [f"{kind} cleared" for kind in pool.facts.announced if kind not in types]
    return Change("condition", "; ".join(news), facts=replace(pool.facts, announced=types))


def announce_damage(pool: Pool, now: float) -> Change | None:
    """A damaged record takes no writes, so this is a note alone."""
    return Change("condition", str(conditions(pool, None, now)[0])) if pool.damage else None


def _fail_unbegun(draft: Draft, spec: PoolSpec, cause: Fault, busy: Container[str]) -> None:
    """Nothing is created without a listing, so let the autoscaler try another pool."""
    facts = draft.pool.facts
    if draft.now - (facts.list_failing_since or draft.now) < _LISTING_PATIENCE:
        return
    asked_until = facts.group.pending.at if facts.group and facts.group.pending else 0.0
    for machine in draft.pool.machines.unsettled:
        begun = machine.created_at or machine.error or machine.sighting or machine.name in busy
        if machine.phase is Phase.REQUESTED and not begun and machine.recorded_at > asked_until:
            draft.put(machine.failed(cause, draft.now), "failed, as the pool cannot be listed")
            draft.back_off(spec)


def _keep_min(draft: Draft, spec: PoolSpec) -> None:
    pool, retry = draft.pool, draft.facts.raise_to_min
    lowest, _ = pool.bounds(spec)
    if pool.desired_count < lowest:
        if draft.now >= retry.not_before:
            room = MAX_RECORDS - len(pool.machines)
            draft.note(f"raised to its min of {lowest}")
            draft.request(min(lowest - pool.desired_count, room, MACHINES_PER_WRITE))
    elif retry.failures and all(m.phase is Phase.RUNNING for m in pool.machines.unsettled):
        draft.note("healthy again")
        draft.facts = replace(draft.facts, raise_to_min=NO_RETRY)
