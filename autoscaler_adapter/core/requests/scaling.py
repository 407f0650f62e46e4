"""The autoscaler's three scaling calls."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from autoscaler_adapter.core.model.change import ChangeBuilder
from autoscaler_adapter.core.model.errors import Code, RefusedError
from autoscaler_adapter.core.model.limits import MAX_RECORDS
from autoscaler_adapter.core.model.machine import (
    Machine,
    Phase,
    Reason,
    instance_id,
    parse_pending_id,
)
from autoscaler_adapter.core.model.pool import Change, Pool
from autoscaler_adapter.core.model.spec import PoolSpec
from autoscaler_adapter.core.requests.identity import (
    SIGHTING_LASTS,
    NodeRef,
    with_id,
    with_node_name,
)
from autoscaler_adapter.util.text import counted

_ID_QUARANTINE = 10 * 60.0


def increase(pool: Pool, now: float, *, spec: PoolSpec, delta: int) -> Change | None:
    if delta <= 0:
        raise RefusedError(Code.INVALID_ARGUMENT, f"delta must be above zero, not {delta}")
    require_scalable(pool, spec)
    _, highest = pool.bounds(spec)
    if pool.desired_count + delta > highest:
        whose = "its" if highest == spec.max else "its backend's"
        has = f"pool {pool.name} has {counted(pool.desired_count)}"
        cause = f"{has}, and {delta} more would pass {whose} max of {highest}"
        raise RefusedError(Code.OUT_OF_RANGE, cause, "ask for fewer, or raise max")
    if len(pool.machines) + delta > MAX_RECORDS:
        cause = f"pool {pool.name} would hold over {MAX_RECORDS} records"
        raise RefusedError(Code.OUT_OF_RANGE, cause, "let its deletes finish first")
    builder = ChangeBuilder(pool, now)
    builder.request(delta)
    return builder.change("increase")


def decrease(pool: Pool, now: float, *, spec: PoolSpec, delta: int) -> Change | None:
    """Cancel machines that do not exist yet. An OK always lowers the size, and it stays lower."""
    if delta >= 0:
        raise RefusedError(Code.INVALID_ARGUMENT, f"delta must be below zero, not {delta}")
    require_scalable(pool, spec)
    unlisted = cancellable(pool)
    if not unlisted:
        raise RefusedError(
            Code.FAILED_PRECONDITION,
            f"pool {pool.name} has nothing to cancel: the backend lists all of its machines, "
            "and those are deleted only by name",
        )
    builder = ChangeBuilder(pool, now)
    for machine in unlisted[:-delta]:
        builder.drop(machine, Reason.CANCELLED)
    if pool.desired_count - builder.touched < pool.bounds(spec)[0]:
        builder.back_off(spec)
    return builder.change("decrease")


def delete_nodes(
    pool: Pool, now: float, *, spec: PoolSpec, nodes: Sequence[NodeRef]
) -> Change | None:
    require_scalable(pool, spec)
    chosen: dict[str, Machine] = {}
    for node in nodes:
        machine = _resolve(pool, node, now)
        if machine and machine.wanted and not _stale(node, machine):
            _guard(pool, node, machine, now)
            chosen[machine.name] = machine
    lowest, _ = pool.bounds(spec)
    left = pool.desired_count - len(chosen)
    if left < lowest and any(machine.phase is Phase.RUNNING for machine in chosen.values()):
        raise RefusedError(
            Code.FAILED_PRECONDITION,
            f"pool {pool.name} would be left with {counted(left)}, below its min of {lowest}",
            "delete fewer, or lower min",
        )
    reasons = sorted({node.fake_reason or "scale-down" for node in nodes})
    return mark_deleting(pool, now, spec, chosen.values(), "delete", ", ".join(reasons))


def mark_deleting(
    pool: Pool, now: float, spec: PoolSpec, chosen: Iterable[Machine], action: str, why: str
) -> Change | None:
    builder = ChangeBuilder(pool, now)
    for machine in chosen:
        cleared = replace(machine, odd_state="", sighting=None, unregistered=False)
        builder.put(cleared.moved(Phase.DELETING, now), f"deletion requested ({why})")
    if builder.touched and pool.desired_count - builder.touched < pool.bounds(spec)[0]:
        builder.back_off(spec)
    return builder.change(action)


def cancellable(pool: Pool) -> list[Machine]:
    """The machines that the backend has not listed: failed first, then newest."""
    unlisted = (m for m in pool.machines.unsettled if m.wanted and not m.listed)
    return sorted(unlisted, key=lambda m: (m.phase is not Phase.FAILED, -m.recorded_at, m.name))


def require_scalable(pool: Pool, spec: PoolSpec) -> None:
    if not pool.offered:
        raise not_offered(pool.name)
    require_intact(pool)
    if pool.paused(spec):
        cause = f"pool {pool.name} is paused"
        raise RefusedError(Code.FAILED_PRECONDITION, cause, "resume it first")


def require_intact(pool: Pool) -> None:
    if pool.corruption:
        hint = "`autoscaler-adapter verify` says what to do"
        raise RefusedError(Code.FAILED_PRECONDITION, f"pool {pool.name} is corrupt", hint)


def not_offered(pool: str) -> RefusedError:
    cause = f"pool {pool} is not offered until its backend has been listed"
    return RefusedError(Code.NOT_FOUND, cause, "`autoscaler-adapter status` shows why it has not")


def _resolve(pool: Pool, node: NodeRef, now: float) -> Machine | None:
    """The node's machine, or None if that is gone. A gone id beats a name, which may be reused."""
    if machine := with_id(pool, node.provider_id):
        return machine
    pending = parse_pending_id(node.provider_id)
    if pool.tombstones.with_provider_id(node.provider_id, now):
        return None
    if pending and pending[0] == pool.name and pool.tombstones.with_name(pending[1], now):
        return None
    if machine := with_node_name(pool, node.name):
        return machine
    if pool.tombstones.with_name(node.name, now):
        return None
    raise RefusedError(
        Code.NOT_FOUND, f"node {str(node)!r} is not in pool {pool.name}", "nothing was deleted"
    )


def _stale(node: NodeRef, machine: Machine) -> bool:
    """Whether the autoscaler acts on a cached view from before the machine came up."""
    as_unborn = node.fake_reason == "create-error" or parse_pending_id(node.provider_id) is not None
    return as_unborn and machine.phase is Phase.RUNNING


def _guard(pool: Pool, node: NodeRef, machine: Machine, now: float) -> None:
    seen = machine.sighting
    if node.fake_reason == "unregistered" and seen and now - seen.at < SIGHTING_LASTS:
        raise RefusedError(
            Code.FAILED_PRECONDITION,
            f"machine {machine.name} has joined, but its Node has the providerID "
            f"{seen.provider_id!r} instead of {instance_id(pool.name, machine)!r}",
            "it may hold pods, so make the two agree",
        )
    if machine.inherited_at is not None and now - machine.inherited_at < _ID_QUARANTINE:
        raise RefusedError(
            Code.FAILED_PRECONDITION,
            f"the id {machine.provider_id!r} passed to a new machine less than 10 minutes ago, "
            "and this may mean the old one",
            "try again later",
        )
