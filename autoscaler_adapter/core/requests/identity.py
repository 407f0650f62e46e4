"""Matching the Nodes that the autoscaler shows us to machines."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from autoscaler_adapter.core.model.change import ChangeBuilder
from autoscaler_adapter.core.model.machine import Machine, Sighting, parse_pending_id
from autoscaler_adapter.core.model.pool import Change, Pool

SIGHTING_LASTS = 15 * 60.0
_SIGHTING_RENEWED_AFTER = 5 * 60.0


@dataclass(frozen=True, slots=True)
class NodeRef:
    """A Node, or the placeholder that the autoscaler makes up for an instance that has none."""

    provider_id: str
    name: str = ""
    fake_reason: str = ""  # "unregistered" or "create-error" on a placeholder

    def __str__(self) -> str:
        return self.provider_id or self.name


def with_id(pool: Pool, instance_id: str) -> Machine | None:
    """By providerID or by pending id, which stays valid: the autoscaler caches it."""
    if machine := pool.machines.by_provider_id.get(instance_id):
        return machine
    pending = parse_pending_id(instance_id)
    return pool.machines.by_name.get(pending[1]) if pending and pending[0] == pool.name else None


def with_node_name(pool: Pool, name: str) -> Machine | None:
    machine = pool.machines.by_backend_name.get(name) or pool.machines.by_name.get(name)
    return machine if machine and machine.node_name == name else None


def locate(pools: Collection[Pool], provider_id: str, name: str) -> tuple[Pool, Machine] | None:
    """A Node's machine. An id in any pool beats a name."""
    for pool in pools:
        if machine := pool.machines.by_provider_id.get(provider_id):
            return pool, machine
    if parse_pending_id(provider_id):
        return next(((p, m) for p in pools if (m := with_id(p, provider_id))), None)
    return next(((p, m) for p in pools if (m := with_node_name(p, name))), None)


def sighting_after(machine: Machine, node: NodeRef, now: float) -> Sighting | None:
    """What to store, now that `node` has been seen."""
    seen = machine.sighting
    if node.name != machine.node_name or node.fake_reason or not machine.wanted:
        return seen
    if node.provider_id and node.provider_id == machine.provider_id:
        return None
    if seen and seen.provider_id == node.provider_id and now - seen.at < _SIGHTING_RENEWED_AFTER:
        return seen
    return Sighting(node.provider_id, now)


def record_sighting(pool: Pool, now: float, *, node: NodeRef) -> Change | None:
    machine = with_node_name(pool, node.name)
    if machine is None or pool.corruption:
        return None
    sighting = sighting_after(machine, node, now)
    builder = ChangeBuilder(pool, now)
    what = f"its Node has the providerID {node.provider_id!r}"
    builder.put(replace(machine, sighting=sighting), what)
    return builder.change("node")
