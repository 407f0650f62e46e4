"""The cluster's Node objects, as far as the Node controller needs them."""

from collections.abc import Collection
from dataclasses import dataclass, field

from autoscaler_adapter.core.model.machine import Machine
from autoscaler_adapter.core.model.pool import Pool


@dataclass(frozen=True, slots=True)
class Node:
    name: str
    uid: str
    provider_id: str
    ready: bool
    created_at: float
    terminating: bool = False
    version: str = field(default="", compare=False)  # every heartbeat changes it


class NodeIndex:
    """Every Node of the cluster, from a complete list."""

    def __init__(self, nodes: Collection[Node]) -> None:
        self.nodes = nodes
        self.names = {node.name for node in nodes}
        self.provider_ids = {node.provider_id for node in nodes} - {""}

    def unclaimed(self, pools: Collection[Pool]) -> list[Node]:
        """The Nodes whose providerID no machine has. No other can need an action."""
        claimed = set[str]().union(*(pool.machines.by_provider_id for pool in pools))
        return [node for node in self.nodes if node.provider_id not in claimed]

    def has(self, machine: Machine) -> bool:
        return machine.provider_id in self.provider_ids or machine.node_name in self.names
