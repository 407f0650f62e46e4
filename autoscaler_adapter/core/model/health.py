"""What is wrong with a pool. Conditions derive from its state, so they clear with the cause."""

from collections.abc import Iterator, Sequence

from autoscaler_adapter.core.model.conditions import Condition
from autoscaler_adapter.core.model.conditions import ConditionType as Type
from autoscaler_adapter.core.model.errors import ErrorKind
from autoscaler_adapter.core.model.machine import Machine, instance_id
from autoscaler_adapter.core.model.pool import Pool
from autoscaler_adapter.core.model.spec import PoolSpec
from autoscaler_adapter.util.text import clip, counted, some

_RANK = {kind: rank for rank, kind in enumerate(Type)}
_HARMLESS = frozenset({Type.NOT_REGISTERED, Type.PAUSED})


def conditions(pool: Pool, spec: PoolSpec | None, now: float) -> list[Condition]:
    """Worst first. `spec` is None for a pool that is out of the config."""
    found = [*_of_record(pool, spec)]
    if spec is not None:
        found += [*_of_backend(pool, spec, now), *_of_calls(pool), *_of_machines(pool, spec)]
    return sorted(found, key=lambda condition: _RANK[condition.type])


def converged(pool: Pool, spec: PoolSpec | None, now: float) -> bool:
    if spec is None or not pool.status.listed or pool.desired_count < pool.bounds(spec)[0]:
        return False
    if pool.checksums.ds_checksum != pool.checksums.cs_checksum:
        return False
    if any(m.created_at is None or m.missing_since is not None for m in pool.machines.unsettled):
        return False
    group = pool.status.group
    if group and (group.pending or group.size != pool.desired_count - group.surge):
        return False
    return all(condition.type in _HARMLESS for condition in conditions(pool, spec, now))


def mass_loss(pool: Pool) -> Sequence[Machine]:
    """The missing machines, if they are too many to believe. Wrong credentials look like this."""
    wanted = [machine for machine in pool.machines.unsettled if machine.wanted]
    missing = [machine for machine in wanted if machine.missing_since is not None]
    ever_listed = pool.desired_count - sum(not machine.listed for machine in wanted)
    unexplained = len(missing) - (pool.status.group.lost_to_drift if pool.status.group else 0)
    return missing if unexplained > max(2, ever_listed / 2) else ()


def _of_record(pool: Pool, spec: PoolSpec | None) -> Iterator[Condition]:
    if corruption := pool.corruption:
        hint = "" if corruption.repairable else "the pool is paused until you upgrade"
        yield Type.CHECKSUM_MISMATCH.because(corruption.cause, hint)
    if spec is None:
        if pool.machines:
            cause = f"the pool is out of the config, but has {counted(len(pool.machines))}"
            yield Type.ABANDONED.because(cause)
    elif spec.paused:
        yield Type.PAUSED.because("paused in the config", "remove `paused: true` to resume")
    elif pool.status.paused:
        yield Type.PAUSED.because("paused by an operator", pool=pool.name)


def _of_backend(pool: Pool, spec: PoolSpec, now: float) -> Iterator[Condition]:
    status, group = pool.status, pool.status.group
    if status.list_error:
        yield Condition(Type.LIST_FAILING, str(status.list_error))
    if status.conflicts:
        yield Type.PROVIDER_ID_CONFLICT.because(some(status.conflicts))
    if missing := mass_loss(pool):
        cause = f"{counted(len(missing))} vanished together ({_names(missing)})"
        yield Type.MASS_LOSS.because(f"{cause}, so none is replaced")
    lowest, retry = pool.bounds(spec)[0], status.raise_to_min
    if pool.desired_count < lowest and now < retry.not_before:
        cause = f"below its min of {lowest} after a failure or a removal"
        wait = retry.not_before - retry.failed_at
        yield Condition(Type.BACKING_OFF, f"{cause}, and raised again after a wait of {wait:.0f}s")
    if group is None:
        return
    if not group.pending and (surplus := group.size - len(pool.machines) + group.surge) > 0:
        cause = f"the group's size is {surplus} above its machines"
        yield Type.OVERSIZED.because(f"{cause}, and lowering it could end a node")
    if group.problem:
        yield Condition(Type.BACKEND_FAILING, group.problem)
    if group.drifted_from is not None:
        cause = f"something lowered the group's size from {group.drifted_from} to {group.size}"
        yield Type.DRIFT.because(f"{cause}, and it is being put back")


def _of_calls(pool: Pool) -> Iterator[Condition]:
    failing: dict[Type, list[Machine]] = {}
    for machine in pool.machines.unsettled:
        if machine.error:
            kind = Type.CREATE_FAILING if machine.wanted else Type.DELETE_FAILING
            busy = machine.error.kind is ErrorKind.BUSY
            failing.setdefault(Type.BUSY if busy else kind, []).append(machine)
    for kind, machines in failing.items():
        latest = max(machines, key=lambda m: (m.since, m.name))
        yield Condition(kind, clip(f"{latest.error} ({_names(machines)})"))


def _of_machines(pool: Pool, spec: PoolSpec) -> Iterator[Condition]:
    wanted = [machine for machine in pool.machines.unsettled if machine.wanted]
    odd = [f"{m.name} is {m.odd_state}" for m in wanted if m.odd_state]
    if pool.paused(spec):  # in any other pool, a missing machine is soon replaced
        odd += [f"{m.name} is missing" for m in wanted if m.missing_since is not None]
    if odd:
        yield Type.NOT_RUNNING.because(some(sorted(odd)))
    if mismatched := sorted(
        f"the Node {m.node_name} has {m.sighting.provider_id!r} "
        f"where the backend lists {instance_id(pool.name, m)!r}"
        for m in wanted
        if m.sighting
    ):
        yield Type.PROVIDER_ID_MISMATCH.because(some(mismatched, 2))
    if absent := [machine for machine in wanted if machine.unregistered]:
        yield Type.NOT_REGISTERED.because(f"running, but no Node has joined: {_names(absent)}")


def _names(machines: Sequence[Machine]) -> str:
    return some(sorted(machine.name for machine in machines))
