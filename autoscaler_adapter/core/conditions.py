"""What is wrong with a pool. Conditions derive from its state, so they clear with the cause."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from autoscaler_adapter.core.faults import ErrorKind
from autoscaler_adapter.core.machine import Machine, instance_id
from autoscaler_adapter.core.observe import mass_loss
from autoscaler_adapter.core.pool import Pool
from autoscaler_adapter.core.spec import PoolSpec
from autoscaler_adapter.core.text import clip, counted, some

POOL_CONDITIONS = (
    "ChecksumMismatch",
    "MassLoss",
    "ListFailing",
    "ProviderIDConflict",
    "ProviderIDMismatch",
    "CreateFailing",
    "DeleteFailing",
    "BackendFailing",
    "Drift",
    "NotRegistered",
    "NotRunning",
    "Oversized",
    "BackingOff",
    "Abandoned",
    "Busy",
    "Paused",
)
"""Every type, worst first."""

_HARMLESS = frozenset({"NotRegistered", "Paused"})


@dataclass(frozen=True, slots=True)
class Condition:
    type: str
    message: str

    def __str__(self) -> str:
        return f"{self.type}: {self.message}"


def conditions(pool: Pool, spec: PoolSpec | None, now: float) -> list[Condition]:
    """Worst first. `spec` is None for a pool that is out of the config."""
    found = dict(_of_record(pool, spec))
    if spec is not None:
        found.update(_of_backend(pool, spec, now))
        found.update(_of_calls(pool))
        found.update(_of_machines(pool, spec))
    return [Condition(kind, clip(found[kind])) for kind in POOL_CONDITIONS if kind in found]


def converged(pool: Pool, spec: PoolSpec | None, now: float) -> bool:
    if spec is None or not pool.facts.listed or pool.desired_count < pool.bounds(spec)[0]:
        return False
    if pool.seal.ds_checksum != pool.seal.cs_checksum:
        return False
    if any(m.created_at is None or m.missing_since is not None for m in pool.machines.unsettled):
        return False
    group = pool.facts.group
    if group and (group.pending or group.size != pool.desired_count - group.spares):
        return False
    return all(condition.type in _HARMLESS for condition in conditions(pool, spec, now))


def _of_record(pool: Pool, spec: PoolSpec | None) -> Iterator[tuple[str, str]]:
    if damage := pool.damage:
        cure = "run `autoscaler-adapter verify --repair`" if damage.repairable else "upgrade"
        yield "ChecksumMismatch", f"{damage.cause}; the pool is paused until you {cure}"
    if spec is None:
        if pool.machines:
            message = (
                f"the pool is out of the config, but has {counted(len(pool.machines))}; "
                "put it back with min: 0 and max: 0 to empty it, or `forget` it"
            )
            yield "Abandoned", message
    elif spec.paused:
        yield "Paused", "paused in the config; remove `paused: true` to resume"
    elif pool.facts.paused:
        yield "Paused", f"paused by an operator; `autoscaler-adapter resume {pool.name}` ends it"


def _of_backend(pool: Pool, spec: PoolSpec, now: float) -> Iterator[tuple[str, str]]:
    facts = pool.facts
    if facts.list_error:
        yield "ListFailing", str(facts.list_error)
    if facts.conflicts:
        yield "ProviderIDConflict", f"{some(facts.conflicts)}; list each machine in one pool only"
    if missing := mass_loss(pool):
        message = (
            f"{counted(len(missing))} vanished together ({_names(missing)}), so none is replaced; "
            "check the driver's credentials, or `remove --force` them if they are gone"
        )
        yield "MassLoss", message
    lowest, _ = pool.bounds(spec)
    if pool.desired_count < lowest and now < facts.raise_to_min.not_before:
        wait = facts.raise_to_min.not_before - facts.raise_to_min.failed_at
        message = (
            f"below its min of {lowest} after a failure or a removal; "
            f"it is raised again after a wait of {wait:.0f}s"
        )
        yield "BackingOff", message
    if facts.group and not facts.group.pending:
        surplus = facts.group.size - (len(pool.machines) - facts.group.spares)
        if surplus > 0:
            message = (
                f"the group's size is {surplus} above its machines, and lowering it could end a "
                "node; what the backend launches is taken in, and drained if it is idle"
            )
            yield "Oversized", message
    if facts.group and facts.group.problem:
        yield "BackendFailing", facts.group.problem
    if facts.group and facts.group.drifted_from is not None:
        message = (
            f"something lowered the group's size from {facts.group.drifted_from} to "
            f"{facts.group.size}, and it is being put back; if Terraform manages the group, "
            "list its size (desired_capacity on AWS) under lifecycle.ignore_changes"
        )
        yield "Drift", message


def _of_calls(pool: Pool) -> Iterator[tuple[str, str]]:
    failing: dict[str, list[Machine]] = {}
    for machine in pool.machines.unsettled:
        if machine.error:
            failure = "CreateFailing" if machine.wanted else "DeleteFailing"
            kind = "Busy" if machine.error.kind is ErrorKind.BUSY else failure
            failing.setdefault(kind, []).append(machine)
    for kind, machines in failing.items():
        latest = max(machines, key=lambda m: (m.since, m.name))
        yield kind, f"{latest.error} ({_names(machines)})"


def _of_machines(pool: Pool, spec: PoolSpec) -> Iterator[tuple[str, str]]:
    wanted = [machine for machine in pool.machines.unsettled if machine.wanted]
    odd = [f"{m.name} is {m.odd_state}" for m in wanted if m.odd_state]
    if pool.paused(spec):  # elsewhere a missing machine is soon replaced
        odd += [f"{m.name} is missing" for m in wanted if m.missing_since is not None]
    if odd:
        yield "NotRunning", f"{some(sorted(odd))}; it still counts, so mend it or `remove` it"
    if mismatched := sorted(
        f"the Node {m.node_name} has {m.sighting.provider_id!r} "
        f"where the backend lists {instance_id(pool.name, m)!r}"
        for m in wanted
        if m.sighting
    ):
        yield "ProviderIDMismatch", f"{some(mismatched, 2)}; give the kubelet the listed providerID"
    if absent := [machine for machine in wanted if machine.unregistered]:
        yield "NotRegistered", f"running, but no Node has joined: {_names(absent)}; see its kubelet"


def _names(machines: Sequence[Machine]) -> str:
    return some(sorted(machine.name for machine in machines))
