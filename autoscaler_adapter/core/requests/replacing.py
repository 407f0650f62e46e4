"""The operator's request to replace machines. The leader then takes them in turn."""

from collections.abc import Sequence
from dataclasses import replace

from autoscaler_adapter.core.model.change import ChangeBuilder
from autoscaler_adapter.core.model.errors import Code, RefusedError
from autoscaler_adapter.core.model.machine import Machine, Phase
from autoscaler_adapter.core.model.pool import Change, Pool
from autoscaler_adapter.core.model.spec import PoolSpec
from autoscaler_adapter.core.requests.operator import find_machine
from autoscaler_adapter.core.requests.scaling import require_intact, require_scalable
from autoscaler_adapter.util.backoff import NO_RETRY
from autoscaler_adapter.util.text import some


def plan_replacement(
    pool: Pool, now: float, *, spec: PoolSpec, names: Sequence[str] | None
) -> list[Machine]:
    """The machines that `names` mean, oldest first. None means all that can be replaced."""
    require_scalable(pool, spec)
    successors = {r.successor for r in pool.status.replacing.active}
    if names is None:
        chosen = {m.name: m for m in pool.machines if _has_node(m) and m.name not in successors}
    else:
        found = (find_machine(pool, name, now) for name in names)
        chosen = {machine.name: machine for machine in found if machine and machine.wanted}
    if absent := sorted(name for name, machine in chosen.items() if not _has_node(machine)):
        cause = f"there is no Node to drain on {some(absent)}"
        raise RefusedError(Code.FAILED_PRECONDITION, cause, "wait for it to join, or `remove` it")
    if new := sorted(chosen.keys() & successors):
        cause = f"{some(new)} is still taking over from another machine"
        raise RefusedError(Code.FAILED_PRECONDITION, cause, "wait until that one has gone")
    return sorted(chosen.values(), key=lambda machine: (machine.recorded_at, machine.name))


def request_replacement(
    pool: Pool, now: float, *, spec: PoolSpec, names: Sequence[str] | None
) -> Change | None:
    """It also ends a backoff, since the operator may have fixed what failed."""
    builder = ChangeBuilder(pool, now)
    machines = plan_replacement(pool, now, spec=spec, names=names)
    for machine in machines:
        builder.put(replace(machine, replace_requested=True), "replacement requested")
    if machines and pool.status.replacing.failure:
        builder.update(replacing=replace(pool.status.replacing, retry=NO_RETRY, failure=""))
        builder.note("the backoff is ended")
    return builder.change("replace")


def cancel_replacement(pool: Pool, now: float, *, spec: PoolSpec | None) -> Change | None:
    """Withdraw every request. The leader then undoes what is under way."""
    require_intact(pool)
    builder = ChangeBuilder(pool, now)
    for machine in pool.machines:
        if machine.replace_requested and machine.wanted:
            builder.put(replace(machine, replace_requested=False), "replacement cancelled")
    return builder.change("replace")


def _has_node(machine: Machine) -> bool:
    return machine.phase is Phase.RUNNING and not machine.unregistered
