"""The Nodes of the model's cluster. Nothing deletes a dead one, unless a rule does."""

from dataclasses import dataclass

from autoscaler_adapter.core.model.listing import State
from tests.model.backends import Server

# How a server's kubelet registers: its Node's name and providerID.
KUBELETS = {
    "plain": lambda server: (server.name.lower(), server.provider_id),
    "with a domain": lambda server: (f"{server.name.lower()}.example.com", server.provider_id),
    "k3s": lambda server: (server.name.lower(), f"k3s://{server.name.lower()}"),
    "no providerID": lambda server: (f"{server.name.lower()}-0a1b2c3d", ""),
}


@dataclass(frozen=True)
class Node:
    name: str
    provider_id: str
    server: Server


class Cluster:
    def __init__(self, kubelet):
        self.register = KUBELETS[kubelet]
        self.nodes = {}

    def join(self, server):
        """A kubelet takes over a Node of its name. It may do so before it is listed as running."""
        if server.state in (State.CREATING, State.RUNNING):
            name, provider_id = self.register(server)
            self.nodes[name] = Node(name, provider_id, server)

    def has_node(self, server):
        return any(node.server is server for node in self.nodes.values())

    def has_id(self, provider_id):
        return any(node.provider_id == provider_id for node in self.nodes.values())

    def delete_dead(self, servers, spare=lambda node: False):
        self.nodes = {
            n: node for n, node in self.nodes.items() if node.server in servers or spare(node)
        }
