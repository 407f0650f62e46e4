"""The example with twelve pools, served against the fake Hetzner and AWS APIs."""

import re
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from autoscaler_adapter._pb import externalgrpc_pb2 as pb
from autoscaler_adapter.config import load
from autoscaler_adapter.drivers.registry import settings_model
from autoscaler_adapter.util.quantity import parse_quantity
from tests.drivers.fakes import hetzner
from tests.drivers.fakes.aws import REGION, auto_scaling_group, image, launch_template
from tests.drivers.fakes.http import serve

EXAMPLE = Path(__file__).parents[2] / "deploy/examples/twelve-pools/adapter.yaml"
GPU = "nvidia.com/gpu"

# Instance type, CPUs, advertised GiB of memory, architecture, GPU, volume topology, price.
EXPECTED = {
    "small": ("cx23", 2, 4, "amd64", None, "fsn1", 0.0048),
    "general": ("cpx32", 4, 8, "amd64", None, "fsn1", 0.0168),
    "general-helsinki": ("cpx32", 4, 8, "amd64", None, "hel1", 0.017),
    "database": ("ccx33", 8, 32, "amd64", None, "fsn1", 0.0769),
    "arm": ("cax21", 4, 8, "arm64", None, "fsn1", 0.0096),
    "arm-large": ("cax41", 16, 32, "arm64", None, "fsn1", 0.0384),
    "aws-general": ("m7i.xlarge", 4, 16, "amd64", None, "eu-west-1a", 0.225),
    "aws-memory": ("r7i.2xlarge", 8, 64, "amd64", None, "eu-west-1b", 0.6),
    "aws-arm": ("c7g.xlarge", 4, 8, "arm64", None, "eu-west-1a", 0.155),
    "aws-spot": (None, 2, 8, "amd64", None, None, 0.04),
    "aws-gpu": ("g5.xlarge", 4, 16, "amd64", "NVIDIA-A10G", "eu-west-1a", 1.12),
    "aws-gpu-arm": ("g5g.xlarge", 4, 8, "arm64", "NVIDIA-T4G", "eu-west-1a", 0.47),
}
TAINTS = {"database": ["role"], "aws-gpu": [GPU], "aws-gpu-arm": [GPU]}


def groups():
    arm = image(architecture="arm64")
    taint = f"k8s.io/cluster-autoscaler/node-template/taint/{GPU}"
    tainted = {"Tags": [{"Key": taint, "Value": "true:NoSchedule"}]}
    types = [{"InstanceType": "m5.xlarge"}, {"InstanceType": "m5.large"}]
    spot = {
        "LaunchTemplate": {"LaunchTemplateSpecification": launch_template(), "Overrides": types},
        "InstancesDistribution": {"OnDemandPercentageAboveBaseCapacity": 0},
    }
    return {
        "prod-general": {"LaunchTemplate": launch_template("m7i.xlarge")},
        "prod-memory": {
            "LaunchTemplate": launch_template("r7i.2xlarge"),
            "AvailabilityZones": [f"{REGION}b"],
        },
        "prod-arm": {"LaunchTemplate": launch_template("c7g.xlarge", ImageId=arm)},
        "prod-spot": {
            "MixedInstancesPolicy": spot,
            "AvailabilityZones": [f"{REGION}a", f"{REGION}b"],
        },
        "prod-gpu": {"LaunchTemplate": launch_template("g5.xlarge"), **tainted},
        "prod-gpu-arm": {"LaunchTemplate": launch_template("g5g.xlarge", ImageId=arm), **tainted},
    }


@pytest.fixture
def adapter(make_adapter):
    """Serves the example with the fake APIs' endpoints. There is no cluster to join."""
    config, project = yaml.safe_load(EXAMPLE.read_text()), hetzner.Project()
    project.add_snapshot({"os": "node"})
    with ExitStack() as stack:
        endpoints = {"hetzner": f"{stack.enter_context(serve(project))}/v1"}
        for name, settings in groups().items():
            group = stack.enter_context(auto_scaling_group(name=name, **settings))
            endpoints[name] = group.driver["endpoint"]
        for pool in config["pools"]:
            pool["driver"]["endpoint"] = endpoints[pool["driver"].get("group", "hetzner")]
            pool.pop("join", None)
        adapter = make_adapter(start=False, env={"HCLOUD_TOKEN": hetzner.TOKEN})
        adapter.config |= {"defaults": config["defaults"], "pools": config["pools"]}
        adapter.configure(reconcile={"interval": "30s"})
        yield adapter.start()
        adapter.stop()


def test_each_pool_takes_four_lines_at_most_and_states_no_size(monkeypatch):
    monkeypatch.setenv("HCLOUD_TOKEN", hetzner.TOKEN)
    assert list(load(EXAMPLE, driver_model=settings_model).specs) == list(EXPECTED)
    text = EXAMPLE.read_text()
    pools = re.split(r"^  - ", text.partition("\npools:\n")[2], flags=re.MULTILINE)[1:]
    assert (len(pools), max(len(pool.strip().splitlines()) for pool in pools)) == (12, 4)
    config = yaml.safe_load(text)
    for pool in (config["defaults"], *config["pools"]):
        assert pool.get("node", {}).keys() <= {"labels", "taints"}
        assert "pricePerHour" not in pool


def test_each_pool_is_served_with_its_catalogue_template_and_price(adapter):
    for pool, (instance_type, cpus, gibs, arch, gpu, topology, price) in EXPECTED.items():
        request = pb.NodeGroupTemplateNodeInfoRequest(id=pool)
        node = adapter.stub.NodeGroupTemplateNodeInfo(request).nodeInfo
        labels = node.metadata.labels
        offered = {name: parse_quantity(q.string) for name, q in node.status.allocatable.items()}
        aws = pool.startswith("aws-")
        volumes = "topology.ebs.csi.aws.com/zone" if aws else "csi.hetzner.cloud/location"
        assert offered["cpu"] == cpus, pool
        assert 0.85 * gibs < offered["memory"] / 2**30 < 0.95 * gibs, pool
        assert offered["ephemeral-storage"] > 10 * 2**30, pool
        assert (offered.get(GPU), labels.get(f"{GPU}.product")) == (gpu and 1, gpu), pool
        assert labels["kubernetes.io/arch"] == arch, pool
        assert labels.get("node.kubernetes.io/instance-type") == instance_type, pool
        assert labels.get(volumes) == topology, pool
        simulated = pb.PricingNodePriceRequest(node={"name": f"template-node-for-{pool}-1"})
        assert adapter.stub.PricingNodePrice(simulated).price == pytest.approx(price), pool
        assert [taint.key for taint in node.spec.taints] == TAINTS.get(pool, []), pool
