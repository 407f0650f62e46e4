"""Which labels a kubelet may put on its own Node. Given any other, it refuses to start."""

from collections.abc import Mapping

_RESERVED_DOMAINS = (".kubernetes.io", ".k8s.io")
_KUBELET_DOMAINS = (".kubelet.kubernetes.io", ".node.kubernetes.io")
_KUBELET_KEYS = {
    "topology.kubernetes.io/region",
    "topology.kubernetes.io/zone",
    "failure-domain.beta.kubernetes.io/region",
    "failure-domain.beta.kubernetes.io/zone",
    "beta.kubernetes.io/instance-type",
}
# The kubelet finds these out, and is right where the config is wrong.
_DETECTED = {
    "kubernetes.io/arch",
    "kubernetes.io/hostname",
    "kubernetes.io/os",
    "beta.kubernetes.io/arch",
    "beta.kubernetes.io/os",
}


def split_labels(labels: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """The labels to give the kubelet, and those to patch onto its Node afterwards."""
    by_kubelet: dict[str, str] = {}
    to_patch: dict[str, str] = {}
    for key, value in labels.items():
        if key not in _DETECTED:
            (by_kubelet if _kubelet_may_set(key) else to_patch)[key] = value
    return by_kubelet, to_patch


def _kubelet_may_set(key: str) -> bool:
    domain = "." + key.rpartition("/")[0]
    return (
        not domain.endswith(_RESERVED_DOMAINS)
        or domain.endswith(_KUBELET_DOMAINS)
        or key in _KUBELET_KEYS
    )
