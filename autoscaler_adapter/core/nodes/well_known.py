"""Resources, labels and taints that Kubernetes and the autoscaler give a meaning."""

import re

from autoscaler_adapter.core.model.spec import CPU, GPU, MEMORY, PODS, STORAGE

INSTANCE_TYPE = "node.kubernetes.io/instance-type"
UNINITIALIZED = "node.cloudprovider.kubernetes.io/uninitialized"
TO_BE_DELETED = "ToBeDeletedByClusterAutoscaler"
STARTUP = 15 * 60.0  # as long as the autoscaler takes a Node to be starting
FROM_KUBELET = (CPU, MEMORY, STORAGE, PODS)
VOLUME_LIMIT_PREFIX = "attachable-volumes-"  # listed among a Node's resources; no pod asks for it
# The resources that the autoscaler counts as GPUs.
GPUS_ALWAYS_KNOWN = (GPU, "microsoft.com/directx")
GPUS_KNOWN_TO_1_36 = ("amd.com/gpu", "gpu.intel.com/xe", "habana.ai/gaudi")
# Not every key under a `topology` domain: those of local volumes name a single Node.
_TOPOLOGY = re.compile(
    r"node\.kubernetes\.io/instance-type"
    r"|([^/]*\.)?(topology|csi)\.[^/]+/(zone|zone-id|region|location|datacenter)"
)
# Exactly the taints that the autoscaler leaves out of a template, unless its flags name more.
IGNORED_TAINTS = re.compile(
    r"""node\.kubernetes\.io/
        (not-ready|unreachable|unschedulable|network-unavailable|(memory|disk|pid)-pressure)
    | node\.cloudprovider\.kubernetes\.io/(uninitialized|shutdown)
    | (ignore|startup|status)-taint\.cluster-autoscaler\.kubernetes\.io/.*
    | cloud\.google\.com/impending-node-termination | NodeWithImpairedVolumes
    | ToBeDeletedByClusterAutoscaler | DeletionCandidateOfClusterAutoscaler""",
    re.VERBOSE,
)
# The taints of a Node that is Ready, but still starting or already on its way out.
NOT_IN_SERVICE = re.compile(
    r"""node\.kubernetes\.io/(not-ready|unreachable|network-unavailable|out-of-service)
    | node\.cloudprovider\.kubernetes\.io/(uninitialized|shutdown)
    | (ignore|startup)-taint\.cluster-autoscaler\.kubernetes\.io/.* | .*/agent-not-ready
    | ToBeDeletedByClusterAutoscaler""",
    re.VERBOSE,
)


def is_topology(key: str) -> bool:
    """Whether a label says where a machine is, or of which type."""
    return _TOPOLOGY.fullmatch(key) is not None
