"""What real autoscalers buy on the strength of described and learned templates."""

import pytest

from tests.cluster.test_scaling import WHOLE_NODE, pools_of_pods
from tests.support.control_plane import NODES
from tests.support.scripted import ScriptedBackend

LOCATION, GPU, GPU_LABEL = "csi.hetzner.cloud/location", "nvidia.com/gpu", "nvidia.com/gpu.product"
ADVERTISED, REAL = {"cpu": 2, "memory": "4Gi"}, {"cpu": 2, "memory": "3714Mi"}


@pytest.fixture
def described(tmp_path):
    """Makes the keys of a pool that has no `node`, and whose backend describes this one."""

    def make(name, price=None, **node):
        backend = ScriptedBackend(tmp_path / name, describe=True)
        backend.script("describe", description={"node": ADVERTISED | node, "pricePerHour": price})
        return {"node": None, "driver": backend.driver}

    return make


def started(make_adapter, kube, pools, **more):
    access = {"kubeconfig": str(kube.kubeconfig)}
    return make_adapter(pools, kubernetes=access, reconcile={"interval": "1s"}, **more)


def add_zonal_volume(kube, name, location):
    """A bound volume, which only Nodes in `location` can attach."""
    spec = {"accessModes": ["ReadWriteOnce"]}
    there = {"matchExpressions": [{"key": LOCATION, "operator": "In", "values": [location]}]}
    volume = spec | {
        "capacity": {"storage": "1Gi"},
        "csi": {"driver": "csi.hetzner.cloud", "volumeHandle": name},
        "claimRef": {"namespace": "default", "name": name},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [there]}},
    }
    kube.request("POST", "/api/v1/persistentvolumes", {"metadata": {"name": name}, "spec": volume})
    claim = spec | {"volumeName": name, "resources": {"requests": {"storage": "1Gi"}}}
    metadata = {"name": name, "annotations": {"pv.kubernetes.io/bind-completed": "yes"}}
    claims = "/api/v1/namespaces/default/persistentvolumeclaims"
    kube.request("POST", claims, {"metadata": metadata, "spec": claim})
    return [{"name": "data", "persistentVolumeClaim": {"claimName": name}}]


def test_described_pools_grow_from_zero_by_catalogue_price_beside_one_without_a_template(
    kube, make_adapter, autoscale, described, tmp_path
):
    prices = {"a": 0.4, "cheap": 0.1, "c": 0.2}
    pools = {name: described(name, price) for name, price in prices.items()}
    silent = ScriptedBackend(tmp_path / "silent", describe=True)
    silent.fail("describe", "auth")
    pools["silent"] = {"node": None, "driver": silent.driver, "min": 1}
    adapter = make_adapter(pools, offered=prices, reconcile={"interval": "1s"})
    adapter.until(silent.machines)
    kube.add_node(name := silent.machines()[0], f"scripted://{name}", resources={"cpu": "1"})
    autoscaler = autoscale(adapter, real=dict.fromkeys(prices, REAL), expander="price", v=5)

    kube.add_pods("web", 2, WHOLE_NODE | {"memory": "3Gi"})
    assert list(pools_of_pods(kube, autoscaler).values()) == ["cheap"] * 2
    assert (autoscaler.scale_ups(), autoscaler.lost_loops()) == ([("cheap", 2)], [])
    for pool, price in prices.items():
        assert f"Price expander for {pool}: all_nodes_price={2 * price:f}" in autoscaler.log()


def test_a_pod_that_cannot_fit_costs_one_machine_and_none_after_both_programs_restart(
    kube, make_adapter, autoscale, described
):
    adapter = started(make_adapter, kube, {"typed": {}, "described": described("described")})
    autoscaler = autoscale(adapter, kubelets=False)
    kube.add_pods("large", 1, {"memory": "3900Mi"})
    autoscaler.until(autoscaler.scale_ups, 60, "a scale-up")
    [provider_id] = adapter.wait_running("typed", 1)
    autoscaler.wait_loops(1)
    kube.add_node(provider_id.rpartition("/")[2], provider_id, resources={"memory": "3714Mi"})

    autoscaler.until(lambda: list(kube.nodes()) == ["control-plane"], 60, "the idle Node to go")
    autoscaler.wait_loops(3)
    assert autoscaler.scale_ups() == [("typed", 1)]

    autoscaler.kill()
    adapter.restart()
    autoscaler.spawn().wait_loops(5)
    assert autoscaler.scale_ups() == [("typed", 1)]
    assert (adapter.target("typed"), adapter.target("described")) == (0, 0)
    kube.add_pods("fitting", 1, {"memory": "3714Mi"})
    autoscaler.until(lambda: adapter.target("typed") == 1, 60, "a machine for a pod that fits")


def test_a_pod_with_a_zonal_volume_grows_a_described_or_a_learned_pool_from_zero(
    kube, make_adapter, autoscale, described
):
    real = {zone: REAL | {"labels": {LOCATION: zone}} for zone in ("fsn1", "hel1", "nbg1")}
    pools = {zone: described(zone, labels={LOCATION: zone}) for zone in ("fsn1", "hel1")}
    adapter = started(make_adapter, kube, pools | {"nbg1": {}})
    adapter.increase("nbg1", 1)
    autoscaler = autoscale(adapter, real=real, remove_nodes=False)
    autoscaler.until(lambda: len(kube.nodes()) == 2, 60, "a Node to learn from")
    autoscaler.until(lambda: len(kube.nodes()) == 1, 60, "the idle Node to go")
    autoscaler.kill()  # and with it, whatever it remembers of that Node
    autoscaler.spawn()

    for zone in ("hel1", "nbg1"):
        kube.add_pods(zone, 1, WHOLE_NODE, volumes=add_zonal_volume(kube, zone, zone))
    assert pools_of_pods(kube, autoscaler) == {"hel1-0": "hel1", "nbg1-0": "nbg1"}
    assert sorted(autoscaler.scale_ups()) == [("hel1", 1), ("nbg1", 1)]


def test_a_gpu_pod_whose_driver_is_late_gets_one_machine(kube, make_adapter, autoscale, described):
    kube.add_pods("train", 1, {GPU: "1"})  # first, since the autoscaler lets it wait 30 s
    adapter = started(make_adapter, kube, {"gpu": described("gpu", gpu={"count": 1, "type": "l4"})})
    autoscaler = autoscale(adapter, kubelets=False)
    autoscaler.until(autoscaler.scale_ups, 90, "a scale-up")
    [provider_id] = adapter.wait_running("gpu", 1)

    # As a kubelet does, it registers before it is Ready, and with neither the label nor the GPU.
    name = provider_id.rpartition("/")[2]
    kube.add_node(name, provider_id, ready=False)
    autoscaler.wait_loops(2)
    ready = {"conditions": [{"type": "Ready", "status": "True"}]}
    kube.request("PATCH", f"{NODES}/{name}/status", {"status": ready})
    autoscaler.wait_loops(8)
    assert autoscaler.scale_ups() == [("gpu", 1)]

    kube.request("PATCH", f"{NODES}/{name}", {"metadata": {"labels": {GPU_LABEL: "NVIDIA-L4"}}})
    gpu = {"capacity": {GPU: "1"}, "allocatable": {GPU: "1"}}
    kube.request("PATCH", f"{NODES}/{name}/status", {"status": gpu})
    assert autoscaler.until(kube.placements, 60, "the pod to have a node") == {"train-0": name}
    assert autoscaler.scale_ups() == [("gpu", 1)]
    adapter.until(
        lambda: adapter.status("gpu")["template"]["labels"][GPU_LABEL]["source"] == "learned"
    )
