"""What a group's owner has said of its Nodes: in tags, or in the EKS node group that it backs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from autoscaler_adapter.drivers import parse_quantity
from autoscaler_adapter.drivers.backends.aws.api import Json

_TEMPLATE = "k8s.io/cluster-autoscaler/node-template/"
_EFFECTS = {
    "NO_SCHEDULE": "NoSchedule",
    "PREFER_NO_SCHEDULE": "PreferNoSchedule",
    "NO_EXECUTE": "NoExecute",
}
_NAME = r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"
_KEY = re.compile(rf"([a-z0-9]([a-z0-9.-]{{0,251}}[a-z0-9])?/)?{_NAME}", re.ASCII)
_VALUE = re.compile(f"({_NAME})?", re.ASCII)


@dataclass
class Stated:
    warnings: list[str]
    labels: dict[str, str] = field(default_factory=dict)
    taints: dict[tuple[str, str], str] = field(default_factory=dict)  # values, by key and effect
    resources: dict[str, str] = field(default_factory=dict)

    def add_tags(self, tags: Mapping[str, str]) -> None:
        """A bad tag is skipped with a warning. The in-tree provider skips it too."""
        for tag, value in sorted(tags.items()):
            if tag.startswith(_TEMPLATE):
                kind, _, key = tag.removeprefix(_TEMPLATE).partition("/")
                try:
                    self._add(kind, key, value.strip())
                except ValueError as error:
                    self.warnings.append(f"the tag {tag!r} is ignored: {error}")

    def add_nodegroup(self, nodegroup: Json) -> None:
        self.add_tags(nodegroup.get("tags", {}))
        self.labels |= nodegroup.get("labels", {})
        self.labels["eks.amazonaws.com/nodegroup"] = nodegroup["nodegroupName"]
        if capacity_type := nodegroup.get("capacityType"):
            self.labels["eks.amazonaws.com/capacityType"] = capacity_type
        for taint in nodegroup.get("taints", ()):
            self.taints[taint["key"], _EFFECTS[taint["effect"]]] = taint.get("value", "")

    def _add(self, kind: str, key: str, value: str) -> None:
        if kind == "autoscaling-options":
            raise ValueError("set this under the pool's `options`")
        if kind not in ("label", "taint", "resources") or not _KEY.fullmatch(key):
            raise ValueError("it does not end in label/KEY, taint/KEY or resources/NAME")
        if kind == "label":
            self.labels[key] = _label_value(value)
        elif kind == "resources":
            parse_quantity(value)
            self.resources[key] = value
        else:
            text, colon, effect = value.rpartition(":")
            if not colon or effect not in _EFFECTS.values():
                raise ValueError(f"{value!r} is not VALUE:EFFECT, such as true:NoSchedule")
            self.taints[key, effect] = _label_value(text)


def _label_value(text: str) -> str:
    if not _VALUE.fullmatch(text):
        raise ValueError(f"Kubernetes does not allow the value {text!r}")
    return text
