"""The sidecar layout scales a pool of one server, which Redfish switches on and off.

One upgrade and one boot serve both, since each takes minutes.
"""

import pytest

from tests.support import chart, sushy
from tests.support.chart import NAMESPACE
from tests.vm.folders import LOGS, empty
from tests.vm.host import ADDRESS
from tests.vm.job import Job
from tests.vm.lab import METAL, METAL_LABELS

pytestmark = pytest.mark.timeout(0)

POOL = "servers"


@pytest.fixture
def redfish(lab):
    """The server's management controller."""
    emulator = sushy.Emulator(empty(LOGS / "redfish"), "qemu:///system", ADDRESS).start()
    yield emulator.system(lab.hypervisor.virsh("domuuid", METAL).strip())
    emulator.kill()


def values(redfish):
    driver = {"type": "power", "timeout": "60s", "hosts": [{"name": METAL, "redfish": redfish}]}
    node = {"cpu": 1, "memory": "1800Mi", "ephemeralStorage": "17Gi", "labels": METAL_LABELS}
    pool = {"name": POOL, "max": 1, "driver": driver, "node": node}
    return {"layout": "sidecar", "config": {"pools": [pool]}}


def test_a_pending_pod_switches_a_server_on_and_its_end_switches_it_off(
    lab, release, redfish, subtests
):
    cluster, hypervisor, job = lab.cluster, lab.hypervisor, Job(lab, POOL)

    release.install(values(redfish))
    with subtests.test("one pod holds the adapter and the only autoscaler, with no certificates"):
        pods = {container["name"]: pod for pod, container in release.containers()}
        assert pods["adapter"] == pods["cluster-autoscaler"]
        assert list(cluster.read("deployments", NAMESPACE, "apis/apps/v1")) == [chart.RELEASE]
        assert [name for name in cluster.read("secrets", NAMESPACE) if name.endswith("-tls")] == []
    with subtests.test("the server is off, and has no Node"):
        assert not hypervisor.is_on(METAL)
        assert METAL not in cluster.read("nodes")

    job.deploy(nodeSelector=METAL_LABELS)
    lab.until(lambda: hypervisor.is_on(METAL), "the server to be switched on")
    lab.ready_node(METAL)
    pod = job.running_on(METAL)
    with subtests.test("the pod runs"):
        job.wait_for_output(pod)
    with subtests.test("its kubelet registered again, and the adapter gave the Node its id"):
        lab.until(lambda: "providerID" in cluster.read("nodes")[METAL]["spec"], "a providerID", 120)
        assert cluster.read("nodes")[METAL]["spec"]["providerID"] == f"power://{METAL}"

    job.delete()
    lab.until(lambda: METAL not in cluster.read("nodes"), f"the Node {METAL} to be deleted")

    with subtests.test("the server shut down by itself, before its Node was deleted"):
        assert hypervisor.virsh("domstate", "--reason", METAL).strip() == "shut off (shutdown)"
    with subtests.test("the autoscaler asked for both, over the socket"):
        asked = [event["event"] for event in release.log() if event.get("actor") == "grpc:unix"]
        assert asked == ["increase", "delete"]
    with subtests.test("the adapter has had no trouble"):
        assert release.alarms() == []
    with subtests.test("doctor finds nothing wrong"):
        assert release.faults() == []
        assert not hypervisor.is_on(METAL)
