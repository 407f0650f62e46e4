"""Which Node objects to delete, and which to give a providerID."""

from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass

from autoscaler_adapter.core.model.machine import Machine, Reason, Tombstone
from autoscaler_adapter.core.model.pool import Change, Pool
from autoscaler_adapter.core.model.spec import PoolSpec
from autoscaler_adapter.core.nodes.node import Node
from autoscaler_adapter.core.requests.identity import with_node_name
from autoscaler_adapter.util.text import some

# Long enough for a dead Node to stop being Ready, and for a new machine to be listed.
_SETTLES_WITHIN = 10 * 60.0


@dataclass(frozen=True, slots=True)
class Delete:
    pool: str
    node: Node
    tombstone: Tombstone


@dataclass(frozen=True, slots=True)
class Fill:
    pool: str
    node: Node
    machine: Machine


NodeAction = Delete | Fill


def action_for(
    node: Node,
    pools: Collection[Pool],
    specs: Mapping[str, PoolSpec],
    ids_in_use: Container[str],
    now: float,
) -> NodeAction | None:
    """`pools` is every stored pool: one that we leave alone still protects its Nodes."""
    if node.terminating or any(node.provider_id in p.machines.by_provider_id for p in pools):
        return None
    same_name = [(p, m) for p in pools if (m := with_node_name(p, node.name))]
    past = [(p, t) for p in pools if (t := _tombstone_of(node, p, now))]
    action: NodeAction | None = None
    if same_name and not node.provider_id:
        left_behind = not node.ready and any(node.created_at <= t.at for _, t in past)
        if len(same_name) == 1 and not left_behind:
            action = _fill(node, *same_name[0], ids_in_use)
    elif past:
        pool, latest = max(past, key=lambda found: found[1].at)
        if _is_dead(node, latest, now, name_reused=bool(same_name)):
            action = Delete(pool.name, node, latest)
    return (
        action
        if any(action and p.name == action.pool and _managed(p, specs) for p in pools)
        else None
    )


def _fill(node: Node, pool: Pool, machine: Machine, ids_in_use: Container[str]) -> Fill | None:
    present = machine.wanted and machine.missing_since is None
    free = machine.provider_id and machine.provider_id not in ids_in_use
    return Fill(pool.name, node, machine) if present and free else None


def record_actions(pool: Pool, now: float, *, done: Sequence[NodeAction]) -> Change | None:
    if not pool.offered:
        return None  # it has been forgotten in the meantime
    notes = []
    if deleted := [action for action in done if isinstance(action, Delete)]:
        notes.append(f"deleted the Node of a gone machine: {some([c.node.name for c in deleted])}")
    if filled := [f"{c.machine.provider_id} on {c.node.name}" for c in done if isinstance(c, Fill)]:
        notes.append(f"filled in the Node's providerID: {some(filled)}")
    about = tuple(
        action.tombstone if isinstance(action, Delete) else action.machine for action in done
    )
    return Change("node", "; ".join(notes), about=about)


def _managed(pool: Pool, specs: Mapping[str, PoolSpec]) -> bool:
    """Whether it is configured and not paused, and its records are current."""
    spec = specs.get(pool.name)
    return spec is not None and not pool.paused(spec) and pool.status.list_error is None


def _tombstone_of(node: Node, pool: Pool, now: float) -> Tombstone | None:
    """By providerID; by name only if the Node or the machine never had one."""
    if gone := pool.tombstones.with_provider_id(node.provider_id, now):
        return gone
    gone = pool.tombstones.with_name(node.name, now)
    if gone is None or (gone.backend_name or gone.name) != node.name:
        return None
    return None if node.provider_id and gone.provider_id else gone


def _is_dead(node: Node, gone: Tombstone, now: float, *, name_reused: bool) -> bool:
    by_id = bool(node.provider_id) and node.provider_id == gone.provider_id
    if name_reused and not by_id:
        return False
    if node.created_at > gone.at:
        # A dying kubelet registered again, or the id has passed to a machine not yet listed.
        return not node.ready and now - node.created_at >= _SETTLES_WITHIN
    if not node.ready:
        return True
    # A Node stays Ready for a minute after its kubelet dies. Later, Ready means a live kubelet.
    just_deleted = gone.reason is Reason.DELETED and now - gone.at < _SETTLES_WITHIN
    return just_deleted and by_id and not name_reused
