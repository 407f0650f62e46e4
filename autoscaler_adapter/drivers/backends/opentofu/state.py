"""The machines in a state, and the resource addresses that belong to each."""

import json
import re
from dataclasses import dataclass

from autoscaler_adapter.drivers import DriverError, ErrorKind, Listed, State

_STATE_VERSION = 4
MARKER = "terraform_data.provider_id"
_NODE = re.compile(r'module\.node\[("(?:[^"\\]|\\.)*")\](?:\.|$)')


@dataclass(slots=True)
class Node:
    """What the state holds of one machine. No output is read: a failed apply leaves them stale."""

    provider_id: str = ""
    tainted: bool = False

    @property
    def ready(self) -> bool:
        return bool(self.provider_id) and not self.tainted

    def listed(self, name: str) -> Listed:
        # Never FAILED: its create knows why it failed, and says so.
        unready = State.UNKNOWN if self.provider_id else State.CREATING
        state = State.RUNNING if self.ready else unready
        return Listed(
            name, state, self.provider_id, backend_state="tainted" if self.tainted else ""
        )


def address(name: str) -> str:
    return f"module.node[{json.dumps(name, ensure_ascii=False)}]"


def machine_of(resource: str) -> str | None:
    found = _NODE.match(resource)
    return json.loads(found[1]) if found else None


def parse_state(output: bytes) -> dict[str, Node]:
    if not output.strip():
        return {}
    nodes: dict[str, Node] = {}
    state = json.loads(output)
    if state["version"] != _STATE_VERSION:
        raise DriverError(ErrorKind.INVALID, "the state's format is unknown", "upgrade the adapter")
    for resource in state["resources"]:
        name = machine_of(module := resource.get("module", ""))
        if name is None or resource["mode"] != "managed":
            continue
        marks = module == address(name) and f"{resource['type']}.{resource['name']}" == MARKER
        for instance in resource["instances"]:
            node = nodes.setdefault(name, Node())
            node.tainted |= instance.get("status") == "tainted"
            if marks and not instance.get("deposed"):
                value = (instance["attributes"].get("input") or {}).get("value")
                node.provider_id = value if isinstance(value, str) else ""
    return nodes
