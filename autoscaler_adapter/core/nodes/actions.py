"""What is due to the cluster's Node objects, and which machines have none."""

from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace

from autoscaler_adapter.core.model.change import ChangeBuilder
from autoscaler_adapter.core.model.limits import MACHINES_PER_WRITE
from autoscaler_adapter.core.model.machine import Machine, Phase, Reason, Tombstone
from autoscaler_adapter.core.model.pool import Change, Pool
from autoscaler_adapter.core.model.spec import PoolSpec
from autoscaler_adapter.core.requests.identity import with_node_name
from autoscaler_adapter.util.text import some

# Time enough for a dead Node to stop being Ready, and for a newcomer to be listed.
_SETTLES_WITHIN = 10 * 60.0
_JOINS_WITHIN = 5 * 60.0
# The autoscaler's 15 minutes include the boot, so a slow one leaves less time to join.
_JOINS_AFTER_REQUEST = 10 * 60.0
_JOINS_NO_SOONER = 60.0


@dataclass(frozen=True, slots=True)
class Node:
    name: str
    uid: str
    provider_id: str
    ready: bool
    created_at: float
    terminating: bool = False
    version: str = field(default="", compare=False)  # every heartbeat changes it


@dataclass(frozen=True, slots=True)
class Delete:
    pool: str
    node: Node
    gone: Tombstone


@dataclass(frozen=True, slots=True)
class Fill:
    pool: str
    node: Node
    machine: Machine


NodeAction = Delete | Fill


class NodeIndex:
    """Every Node of the cluster, from a complete list."""

    def __init__(self, nodes: Collection[Node]) -> None:
        self.nodes = nodes
        self.names = {node.name for node in nodes}
        self.provider_ids = {node.provider_id for node in nodes} - {""}

    def unclaimed(self, pools: Collection[Pool]) -> list[Node]:
        """The Nodes whose providerID no machine has. No other can have a chore."""
        claimed = set[str]().union(*(pool.machines.by_provider_id for pool in pools))
        return [node for node in self.nodes if node.provider_id not in claimed]

    def has(self, machine: Machine) -> bool:
        return machine.provider_id in self.provider_ids or machine.node_name in self.names


def action_for(
    node: Node,
    pools: Collection[Pool],
    specs: Mapping[str, PoolSpec],
    ids_in_use: Container[str],
    now: float,
) -> NodeAction | None:
    """`pools` is every stored pool: one that we do not tend still protects its Nodes."""
    if node.terminating or any(node.provider_id in p.machines.by_provider_id for p in pools):
        return None
    namesakes = [(p, m) for p in pools if (m := with_node_name(p, node.name))]
    past = [(p, g) for p in pools if (g := _gone_machine_of(node, p, now))]

    if namesakes and not node.provider_id:
        pool, machine = namesakes[0]
        left_behind = not node.ready and any(node.created_at <= g.at for _, g in past)
        certain = len(namesakes) == 1 and not left_behind and _tended(pool, specs)
        present = machine.wanted and machine.missing_since is None
        if certain and present and machine.provider_id and machine.provider_id not in ids_in_use:
            return Fill(pool.name, node, machine)
    elif past:
        pool, gone = max(past, key=lambda found: found[1].at)
        if _tended(pool, specs) and _is_dead(node, gone, now, name_reused=bool(namesakes)):
            return Delete(pool.name, node, gone)
    return None


def record_actions(pool: Pool, now: float, *, done: Sequence[NodeAction]) -> Change | None:
    if not pool.offered:
        return None  # forgotten since
    notes = []
    if deleted := [action for action in done if isinstance(action, Delete)]:
        notes.append(f"deleted the Node of a gone machine: {some([c.node.name for c in deleted])}")
    if filled := [f"{c.machine.provider_id} on {c.node.name}" for c in done if isinstance(c, Fill)]:
        notes.append(f"filled in the Node's providerID: {some(filled)}")
    about = tuple(action.gone if isinstance(action, Delete) else action.machine for action in done)
    return Change("node", "; ".join(notes), about=about)


def misjudged(pool: Pool, index: NodeIndex | None, now: float) -> list[Machine]:
    """The machines whose `unregistered` is wrong. With no cluster to look at, none may have it."""
    if pool.corruption:
        return []
    if index is None:
        return [machine for machine in pool.machines.unsettled if machine.unregistered]
    return [m for m in pool.machines if m.unregistered != (not index.has(m) and _overdue(m, now))]


def record_registration(pool: Pool, now: float, *, index: NodeIndex | None) -> Change | None:
    builder = ChangeBuilder(pool, now)
    for machine in misjudged(pool, index, now)[:MACHINES_PER_WRITE]:
        if not machine.unregistered:
            what = "no Node has joined"
        else:
            what = "its Node has joined" if index and index.has(machine) else "no Node is awaited"
        builder.put(replace(machine, unregistered=not machine.unregistered), what)
    return builder.change("node")


def _tended(pool: Pool, specs: Mapping[str, PoolSpec]) -> bool:
    """Whether its records follow the backend, and nobody has told us to keep our hands off."""
    spec = specs.get(pool.name)
    return spec is not None and not pool.paused(spec) and pool.status.list_error is None


def _gone_machine_of(node: Node, pool: Pool, now: float) -> Tombstone | None:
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
    # Ready may be only its last word. It may also be a newcomer's kubelet that took the Node over.
    just_named = gone.reason is Reason.DELETED and now - gone.at < _SETTLES_WITHIN
    return just_named and by_id and not name_reused


def _overdue(machine: Machine, now: float) -> bool:
    if machine.phase is not Phase.RUNNING or machine.odd_state or machine.missing_since is not None:
        return False
    due_at = min(machine.since + _JOINS_WITHIN, machine.recorded_at + _JOINS_AFTER_REQUEST)
    return now >= max(due_at, machine.since + _JOINS_NO_SOONER)
