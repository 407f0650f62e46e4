"""The Node that an instance pool makes. Exoscale's API has no prices."""

from typing import Any

from autoscaler_adapter.drivers import Description

_Json = dict[str, Any]


def described(zone: str, instance_type: _Json, pool: _Json, nodepool: _Json) -> Description:
    """`nodepool` is empty for a plain pool, whose own labels do not reach its Nodes."""
    labels = {
        "node.kubernetes.io/instance-type": f"{instance_type['family']}.{instance_type['size']}",
        "topology.kubernetes.io/region": zone,
        "topology.csi.exoscale.com/zone": zone,
    }
    disk, gpus = pool.get("disk-size"), instance_type.get("gpus")
    node = {
        "cpu": str(instance_type["cpus"]),
        "memory": str(instance_type["memory"]),
        "ephemeralStorage": disk and f"{disk}Gi",
        "pods": nodepool.get("kubelet-max-pods"),
        "arch": "amd64",
        "gpu": gpus and {"count": gpus, "type": instance_type["family"]},
        "labels": labels | (nodepool.get("labels") or {}),
        "taints": [
            {"key": key, "value": taint["value"], "effect": taint["effect"]}
            for key, taint in sorted((nodepool.get("taints") or {}).items())
        ],
    }
    return Description({key: value for key, value in node.items() if value})
