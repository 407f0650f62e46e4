"""Pods of the sidecar layout, with the arguments, probes, volumes and rights of the chart."""

import contextlib
import re
import time

import grpc
import pytest

from tests.cluster.kubelets import Kubelets
from tests.cluster.pods import CORE
from tests.cluster.sidecars import SidecarPod
from tests.support import chart
from tests.support.adapter import Adapter, status_of
from tests.support.waiting import until

LEASE = f"/apis/coordination.k8s.io/v1/namespaces/{chart.NAMESPACE}/leases/cluster-autoscaler"
TAINT = {"key": "node-role.kubernetes.io/control-plane", "effect": "NoSchedule"}
# The pods fit both, and without priorities the autoscaler would choose the smaller.
POOLS = {"small": {}, "preferred": {"node": {"cpu": 2.5, "memory": "8Gi"}}}
# Well below the chart's lease of 180 s, so a Lease that merely ran out would be too late.
HANDOVER = 140
# In the separate layout, 24 probes into an outage, the autoscaler has been restarted.
PROBES_IN_THE_OUTAGE = 26
HEAD_START = 15  # long enough to reconnect and look at the Lease, and half of what the holder gets


class Release:
    """Its pods. For the fake kubelets, it is an adapter: that of the pod which should scale."""

    def __init__(self, kube, stack, new_pod):
        self._kube, self._stack, self._new_pod = kube, stack, new_pod
        self.pods, self._active, self._asked = {}, "a", 0

    def __getattr__(self, name):
        return getattr(self.pods[self._active].client, name)

    def add(self, name):
        pod = self.pods[name] = self._stack.enter_context(self._new_pod(name))
        pod.adapter.until(lambda: '"serving"' in pod.adapter.log(), 90, f"{name} to serve")
        return pod

    def holder(self):
        leases = self._kube.request("GET", LEASE.rpartition("/")[0])["items"]
        return leases and leases[0]["spec"]["holderIdentity"]

    def scales_from(self, pod):
        """Add a workload that needs one more machine, and return how long that took to get."""
        began, self._asked = time.monotonic(), self._asked + 1
        self._active = pod.name
        self._kube.add_pods(f"web-{self._asked}", 1, {"cpu": "1500m"})
        until(self._kube.placements, HANDOVER, f"{pod.name} to scale up")
        assert self.holder() == pod.name
        assert f"setting group preferred size to {self._asked}" in pod.autoscaler.log()
        assert (pod.client.target("preferred"), pod.client.target("small")) == (self._asked, 0)
        return f"{time.monotonic() - began:.0f} s"


@pytest.fixture
def release(autoscaler_binary, minor, kube, mongo, database, tmp_path):
    mongod = mongo.members[0].address
    with contextlib.closing(Adapter(tmp_path, POOLS)) as example:
        config = {key: example.config[key] for key in ("cluster", "pools")}
    values = {
        "layout": "sidecar",
        "config": config | {"reconcile": {"interval": "2s"}},
        "adapter": {"replicas": 1},  # as a simulated pool demands; the pods are the same
        "mongodb": {"uriSecret": "mongo", "database": database.name},
        "autoscaler": {
            "image": {"tag": f"v1.{minor}.0"},
            "args": {"scan-interval": "3s"},
            "priorities": {"20": ["^preferred$"], "10": [".*"]},
        },
    }
    chart.install(kube, values)
    uri = f"mongodb://{mongod}/?directConnection=true"
    kube.request(
        "POST", f"{CORE}/secrets", {"metadata": {"name": "mongo"}, "stringData": {"uri": uri}}
    )
    kube.add_node("control-plane", "other:///control-plane", taints=[TAINT])

    def new_pod(name):
        return SidecarPod(name, kube, tmp_path, POOLS, mongod, autoscaler_binary)

    with contextlib.ExitStack() as stack:
        release = Release(kube, stack, new_pod)
        release.add("a")
        until(lambda: release.holder() == "a", 60)
        release.add("b")
        with Kubelets(kube, release, remove_nodes=False):
            yield release
        for pod in release.pods.values():
            assert pod.adapter.restarts == []
            for container in (pod.adapter, pod.autoscaler):
                assert re.findall(".*forbidden.*", container.log(), re.IGNORECASE) == []


@pytest.mark.timeout(900)
def test_the_work_follows_a_healthy_pod_and_an_outage_of_mongodb_restarts_nothing(
    release, record_property
):
    a, b = release.pods.values()
    release.scales_from(a)
    assert "cquired lease" not in b.autoscaler.log()

    a.remove(gracefully=False)
    died = release.scales_from(b)

    c = release.add("c")
    b.cut_off()
    cut_off = release.scales_from(c)

    # The deposed autoscaler runs on until its renew deadline, and its adapter works again.
    b.reconnect()
    assert b.autoscaler.restarts == []
    refused = status_of(lambda: b.client.delete("preferred", c.client.ids("preferred")[0]))
    assert refused == grpc.StatusCode.FAILED_PRECONDITION

    b.cut_off()
    c.cut_off()
    goal = c.autoscaler.probes_passed + PROBES_IN_THE_OUTAGE
    until(lambda: c.autoscaler.probes_passed >= goal or c.autoscaler.restarts, 400)
    assert c.autoscaler.restarts == []
    assert "Failed to refresh" in c.autoscaler.log()
    assert b.autoscaler.restarts == ["exit status 255"]  # and it has stood by since
    assert "lost master" in b.autoscaler.log()

    # The standby is back first, and finds the holder's last report long out of date.
    b.reconnect()
    with contextlib.suppress(AssertionError):
        until(lambda: release.holder() != "c", HEAD_START)
    assert release.holder() == "c"
    c.reconnect()
    outage = release.scales_from(c)

    c.remove(gracefully=True)
    deleted = release.scales_from(b)

    assert [len(pod.autoscaler.restarts) for pod in (a, b, c)] == [0, 1, 0]
    record_property(
        "summary",
        f"a pod was placed {died} after the active pod died, {cut_off} after it was cut off, "
        f"{deleted} after it was deleted, and {outage} after an outage of MongoDB ended",
    )
