"""The Node that a group's next instance will be. It has only what all its instance types share."""

import asyncio
from collections.abc import Sequence

from autoscaler_adapter.drivers import Description, DriverError, parse_quantity
from autoscaler_adapter.drivers.backends.aws import hardware
from autoscaler_adapter.drivers.backends.aws.api import Api, Json
from autoscaler_adapter.drivers.backends.aws.launches import Launch, Launches
from autoscaler_adapter.drivers.backends.aws.prices import price_per_hour
from autoscaler_adapter.drivers.backends.aws.tags import Stated

# A private VPC may silently drop what goes to the Price List API. Only the price is lost.
PRICE_TIMEOUT = 15.0

_EKS_CLUSTER, _EKS_NODEGROUP = "eks:cluster-name", "eks:nodegroup-name"
_EKSCTL_CLUSTER = "alpha.eksctl.io/cluster-name"
_GPU_LABELS = ("nvidia.com/gpu.product", "k8s.amazonaws.com/accelerator")
_ARCH_LABEL = "kubernetes.io/arch"
_ZONE_LABELS = ("topology.kubernetes.io/zone", "topology.ebs.csi.aws.com/zone")
_KEY_OF_RESOURCE = {"cpu": "cpu", "memory": "memory", "ephemeral-storage": "ephemeralStorage"}


async def described(api: Api, group: Json) -> Description:
    warnings: list[str] = []
    launches = await Launches(api, warnings).of(group)
    tags = {tag["Key"]: tag.get("Value", "") for tag in group.get("Tags", ())}
    stated = Stated(warnings)
    stated.add_tags(tags)
    if _EKS_CLUSTER in tags and _EKS_NODEGROUP in tags:
        await _add_nodegroup(api, stated, tags[_EKS_CLUSTER], tags[_EKS_NODEGROUP])

    in_eks = _EKS_CLUSTER in tags or _EKSCTL_CLUSTER in tags
    resources = hardware.capacity(launches, in_eks=in_eks) | stated.resources
    labels = _labels(launches, api.region, group["AvailabilityZones"]) | stated.labels
    labels.pop(_ARCH_LABEL, None)  # `arch` sets it
    tagged_gpu = next(filter(None, map(labels.get, _GPU_LABELS)), None)
    node = _sizes(resources, tagged_gpu or hardware.gpu_type(launches))
    node["labels"] = labels
    if stated.taints:
        node["taints"] = [
            {"key": key, "value": value, "effect": effect}
            for (key, effect), value in stated.taints.items()
        ]
    if len(architectures := hardware.architectures(launches)) == 1:
        node["arch"] = architectures.pop()
    else:
        warnings.append("the group mixes x86 and ARM instances; give each kind a group of its own")
    price = await _price(api, group, hardware.smallest(launches), warnings)
    return Description(node, price, warnings)


def _labels(launches: Sequence[Launch], region: str, zones: Sequence[str]) -> dict[str, str]:
    labels = {"topology.kubernetes.io/region": region}
    if len(zones) == 1:
        labels |= dict.fromkeys(_ZONE_LABELS, zones[0])
    if len(types := {launch.type["InstanceType"] for launch in launches}) == 1:
        labels["node.kubernetes.io/instance-type"] = types.pop()
    return labels


def _sizes(resources: dict[str, str], gpu_type: str) -> Json:
    """Resources, under the keys of the config's `node` section."""
    node: Json = {}
    for name, amount in resources.items():
        if name in _KEY_OF_RESOURCE:
            node[_KEY_OF_RESOURCE[name]] = amount
        elif name == "pods":
            node["pods"] = int(parse_quantity(amount))
        elif name != hardware.NVIDIA_GPU:
            node.setdefault("resources", {})[name] = amount
        elif count := int(parse_quantity(amount)):
            node["gpu"] = {"count": count, "type": gpu_type}
    return node


async def _add_nodegroup(api: Api, stated: Stated, cluster: str, name: str) -> None:
    try:
        reply = await api.call(
            "eks", lambda client: client.describe_nodegroup(clusterName=cluster, nodegroupName=name)
        )
    except DriverError as error:
        if error.fault.kind.passes:  # better no new description than one that has lost its taints
            raise
        unknown = "the labels and taints of the EKS node group are unknown"
        stated.warnings.append(f"{unknown}: {error.fault.message}")
    else:
        stated.add_nodegroup(reply["nodegroup"])


async def _price(api: Api, group: Json, launch: Launch, warnings: list[str]) -> float | None:
    try:
        async with asyncio.timeout(PRICE_TIMEOUT):
            return await price_per_hour(api, group, launch)
    except DriverError as error:
        warnings.append(f"the price is unknown: {error.fault.message}")
    except TimeoutError:
        warnings.append("the price is unknown: AWS did not answer in time")
    return None
