"""What every instance of a group has, whichever of its types AWS picks."""

import re
from collections import Counter
from collections.abc import Sequence

from autoscaler_adapter.drivers.backends.aws.launches import Launch

NVIDIA_GPU = "nvidia.com/gpu"
_NEURON = "aws.amazon.com/neuron"
# As each maker's device plugin names them.
_GPU_RESOURCES = {
    "NVIDIA": NVIDIA_GPU,
    "AMD": "amd.com/gpu",
    "Habana": "habana.ai/gaudi",
    "Annapurna": _NEURON,
}
_UNITS = {"memory": "Mi", "ephemeral-storage": "Gi"}
_EKS_IMAGES = ("amazon-eks-", "bottlerocket-aws-k8s-")
_KUBELET_MAX_PODS = 110


def capacity(launches: Sequence[Launch], *, in_eks: bool) -> dict[str, str]:
    """The least of each resource. One that some type lacks is left out."""
    least, *others = (_capacity(launch, in_eks=in_eks) for launch in launches)
    for other in others:
        least &= other
    return {name: f"{amount}{_UNITS.get(name, '')}" for name, amount in least.items() if amount}


def smallest(launches: Sequence[Launch]) -> Launch:
    return min(launches, key=lambda each: (_cpus(each), each.type["MemoryInfo"]["SizeInMiB"]))


def architectures(launches: Sequence[Launch]) -> set[str]:
    supported = (launch.type["ProcessorInfo"]["SupportedArchitectures"] for launch in launches)
    return {"arm64" if any(a.startswith("arm64") for a in each) else "amd64" for each in supported}


def gpu_type(launches: Sequence[Launch]) -> str:
    """In the manner of NVIDIA's own label, such as `NVIDIA-A10G`. Just `NVIDIA` if they differ."""
    models = {
        gpu["Name"] for each in launches for gpu in each.type.get("GpuInfo", {}).get("Gpus", ())
    }
    if len(models) != 1:
        return "NVIDIA"
    model = "-".join(re.findall(r"[A-Z0-9]+", models.pop().upper()))
    return "Tesla-T4" if model == "T4" else f"NVIDIA-{model}"


def _capacity(launch: Launch, *, in_eks: bool) -> Counter[str]:
    found = Counter(cpu=_cpus(launch), memory=launch.type["MemoryInfo"]["SizeInMiB"])
    found["ephemeral-storage"] = _disk(launch)
    if in_eks or launch.image.get("Name", "").startswith(_EKS_IMAGES):
        found["pods"] = min(_vpc_addresses(launch), _KUBELET_MAX_PODS)
    for gpu in launch.type.get("GpuInfo", {}).get("Gpus", ()):
        if resource := _GPU_RESOURCES.get(gpu["Manufacturer"]):
            found[resource] += gpu.get("LogicalGpuCount") or gpu["Count"]  # a fraction counts as 0
    if devices := launch.type.get("NeuronInfo", {}).get("NeuronDevices"):
        found[_NEURON] = sum(device["Count"] for device in devices)
    return found


def _cpus(launch: Launch) -> int:
    usual, options = launch.type["VCpuInfo"], launch.settings.get("CpuOptions", {})
    threads = usual.get("DefaultThreadsPerCore", 1)
    cores = options.get("CoreCount", usual["DefaultVCpus"] // threads)
    return int(cores * options.get("ThreadsPerCore", threads))


def _disk(launch: Launch) -> int:
    """GiB of the volume that holds the kubelet's files, or 0 if that is unknown."""
    device = launch.image.get("RootDeviceName")
    if launch.image.get("Name", "").startswith("bottlerocket-"):
        device = "/dev/xvdb"
    for source in (launch.settings, launch.image):
        for mapping in source.get("BlockDeviceMappings", ()):
            size = mapping.get("Ebs", {}).get("VolumeSize")
            if device and size and mapping.get("DeviceName") == device:
                return int(size)
    return 0


def _vpc_addresses(launch: Launch) -> int:
    """The pods that the VPC CNI has addresses for, and two that use the host's."""
    network = launch.type["NetworkInfo"]
    card = network["NetworkCards"][network["DefaultNetworkCardIndex"]]
    return int(card["MaximumNetworkInterfaces"] * (network["Ipv4AddressesPerInterface"] - 1) + 2)
