"""The calls that describe pools, and the service as grpcurl finds it by reflection."""

import json
import subprocess
from functools import partial

import grpc
import pytest

from autoscaler_adapter._pb import externalgrpc_pb2 as pb
from autoscaler_adapter._pb import kubernetes_pb2 as k8s
from tests.support.adapter import Adapter, status_of
from tests.support.tools import tool

SERVICE = "clusterautoscaler.cloudprovider.v1.externalgrpc.CloudProvider"
POOLS = {
    "gpu": {
        "node": {
            "cpu": 4,
            "memory": "16Gi",
            "reserved": {"cpu": "100m"},
            "gpu": {"count": 2, "type": "nvidia-l4"},
            "labels": {"team": "ml"},
            "taints": [{"key": "dedicated", "value": "ml", "effect": "NoSchedule"}],
        },
        "pricePerHour": 2,
        "options": {"scaleDownUnneededTime": "5m", "scaleDownUtilizationThreshold": 0.25},
    },
    "gpu-2": {"min": 1, "pricePerHour": 3},
    "plain": {},
}


@pytest.fixture(scope="module")
def adapter(tmp_path_factory, mongo):
    database = {"uri": mongo.uri, "database": mongo.new_database().name}
    adapter = Adapter(tmp_path_factory.mktemp("described"), POOLS, mongo=database)
    try:
        yield adapter.start()
    finally:
        adapter.close()


def grpcurl(adapter, *arguments, data=None):
    command = [tool("grpcurl"), "-plaintext", *(["-d", json.dumps(data)] if data else [])]
    return subprocess.run(
        [*command, adapter.address, *arguments], capture_output=True, text=True, check=False
    )


def test_the_template_is_the_same_node_in_both_fields(adapter):
    reply = adapter.stub.NodeGroupTemplateNodeInfo(pb.NodeGroupTemplateNodeInfoRequest(id="gpu"))
    node = reply.nodeInfo
    assert node == reply.nodeBytes
    assert {name: q.string for name, q in node.status.allocatable.items()} == {
        "cpu": "3900m",
        "memory": "16Gi",
        "pods": "110",
        "nvidia.com/gpu": "2",
    }
    assert node.status.capacity["cpu"].string == "4"
    assert dict(node.metadata.labels) == {
        "kubernetes.io/hostname": node.metadata.name,
        "kubernetes.io/os": "linux",
        "kubernetes.io/arch": "amd64",
        "nvidia.com/gpu.product": "nvidia-l4",
        "team": "ml",
    }
    assert list(node.spec.taints) == [k8s.Taint(key="dedicated", value="ml", effect="NoSchedule")]


def test_gpu_label_types_and_cleanup(adapter):
    assert adapter.stub.GPULabel(pb.GPULabelRequest()).label == "nvidia.com/gpu.product"
    types = adapter.stub.GetAvailableGPUTypes(pb.GetAvailableGPUTypesRequest()).gpuTypes
    assert list(types) == ["nvidia-l4"]
    adapter.stub.Cleanup(pb.CleanupRequest())
    assert list(adapter.groups()) == list(POOLS)


def options(adapter, pool, **defaults):
    request = pb.NodeGroupAutoscalingOptionsRequest(id=pool, defaults=defaults)
    return adapter.stub.NodeGroupGetOptions(request)


OLD = {"scaleDownUnreadyTime": {"duration": 0}, "MaxNodeProvisionTime": {"duration": 9 * 10**11}}
NEW = {"scaleDownUnreadyDuration": {}, "MaxNodeProvisionDuration": {"seconds": 900}}


@pytest.mark.parametrize("durations", [OLD, NEW, OLD | NEW])
def test_overrides_lie_over_the_defaults_in_both_generations(adapter, durations):
    reply = options(adapter, "gpu", scaleDownGpuUtilizationThreshold=0.5, **durations)
    assert reply.nodeGroupAutoscalingOptions == pb.NodeGroupAutoscalingOptions(
        scaleDownUtilizationThreshold=0.25,
        scaleDownGpuUtilizationThreshold=0.5,
        scaleDownUnneededTime={"duration": 300 * 10**9},
        scaleDownUnneededDuration={"seconds": 300},
        **OLD,
        **NEW,
    )


def test_no_options_go_to_a_pool_without_overrides_or_an_autoscaler_before_1_29(adapter):
    assert options(adapter, "plain", **NEW).ByteSize() == 0
    assert options(adapter, "gpu", scaleDownUnneededTime={"duration": 1}).ByteSize() == 0


@pytest.mark.parametrize("suffix", ["Time", "Timestamp"])
def test_a_node_costs_its_pools_price_times_the_window(adapter, suffix):
    window = {f"start{suffix}": {"seconds": 1000}, f"end{suffix}": {"seconds": 2800}}

    def price(**node):
        return adapter.stub.PricingNodePrice(pb.PricingNodePriceRequest(node=node, **window)).price

    assert price(name="template-node-for-gpu-8674665223082153551") == 1
    assert price(name="template-node-for-gpu-2-8674665223082153551") == 1.5
    assert price(providerID=adapter.wait_running("gpu-2", 1)[0]) == 1.5
    assert price(name="template-node-for-plain-1") > 0
    assert status_of(partial(price, name="stranger")) == grpc.StatusCode.NOT_FOUND


@pytest.mark.parametrize("field", ["pod", "pod_bytes"])
def test_a_pod_costs_more_than_zero_and_more_with_its_requests(adapter, field):
    def price(*cpus, init=()):
        def containers(values):
            return [{"resources": {"requests": {"cpu": {"string": cpu}}}} for cpu in values]

        pod = {"spec": {"containers": containers(cpus), "initContainers": containers(init)}}
        return adapter.stub.PricingPodPrice(pb.PricingPodPriceRequest(**{field: pod})).price

    assert 0 < price() < price("500m") < price("500m", "500m") == price("1", init=["1"])
    assert status_of(partial(price, "lots")) == grpc.StatusCode.INVALID_ARGUMENT


def test_grpcurl_finds_all_15_calls_and_health(adapter):
    assert len(grpcurl(adapter, "list", SERVICE).stdout.split()) == 15
    health = grpcurl(adapter, "grpc.health.v1.Health/Check")
    assert json.loads(health.stdout) == {"status": "SERVING"}


def test_grpcurl_scales_a_pool_and_prints_a_readable_template(adapter):
    def call(method, **data):
        return grpcurl(adapter, f"{SERVICE}/{method}", data=data)

    assert call("NodeGroupIncreaseSize", id="plain", delta=2).returncode == 0
    node = {"providerID": adapter.wait_running("plain", 2)[0]}
    assert call("NodeGroupDeleteNodes", id="plain", nodes=[node]).returncode == 0
    assert json.loads(call("NodeGroupTargetSize", id="plain").stdout) == {"targetSize": 1}
    assert "Code: OutOfRange" in call("NodeGroupIncreaseSize", id="plain", delta=99).stderr
    template = json.loads(call("NodeGroupTemplateNodeInfo", id="plain").stdout)
    assert template["nodeBytes"]["status"]["capacity"]["memory"] == {"string": "4Gi"}
