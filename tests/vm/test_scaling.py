"""One guest's whole life, from a pending pod to nothing."""

import base64

import pytest

from autoscaler_adapter.util.quantity import parse_quantity
from tests.vm.cluster import is_ready
from tests.vm.images import PAUSE
from tests.vm.lab import SYSTEM
from tests.vm.release import libvirt_pool, manifest

# Every wait has a limit of its own, which names what it waited for.
pytestmark = pytest.mark.timeout(0)

# A kubelet refuses to start with the second one, so the adapter has to add it.
LABELS = {"example.com/team": "data", "node-role.kubernetes.io/batch": "true"}
TAINT = {"key": "dedicated", "value": "batch", "effect": "NoSchedule"}
EMULATED = "guests are emulated"  # a fair warning, on a machine without KVM
POOL = libvirt_pool(
    "batch",
    max=2,
    driver={"disk": "10Gi"},
    node={"cpu": 1, "memory": "2Gi", "labels": LABELS, "taints": [TAINT]},
)
POD = manifest(
    "Pod",
    "job",
    spec={
        "nodeSelector": LABELS,
        "tolerations": [TAINT],
        "terminationGracePeriodSeconds": 1,
        "containers": [
            {
                "name": "job",
                "image": PAUSE,
                "command": ["sh", "-c", "echo at work; exec sleep infinity"],
                "resources": {"requests": {"cpu": "500m", "memory": "1Gi"}},
            }
        ],
    },
)


def test_a_pending_pod_boots_a_guest_that_joins_runs_it_and_leaves_nothing(lab, release, subtests):
    cluster, hypervisor = lab.cluster, lab.hypervisor
    volumes_before, requesters_before = hypervisor.volumes(), cluster.certificate_requesters()

    release.install({"config": {"pools": [POOL]}})
    lab.until(lambda: "described: " in str(release.log()), "the pool's description", 120)
    with subtests.test("the first install raises no alarm"):
        assert alarms(release) == []
    estimate = template(release)

    cluster.apply(POD)
    (secret,) = lab.until(cluster.tokens, "a bootstrap token", 180).values()
    token = {key: base64.b64decode(value).decode() for key, value in secret["data"].items()}
    (guest,) = lab.until(lambda: hypervisor.guests() - {SYSTEM}, "a guest", 180)
    lab.ready_node(guest)
    lab.until(lambda: is_ready(cluster.read("pods", "default")["job"]), "the pod to run", 180)
    node = cluster.read("nodes")[guest]

    with subtests.test("the guest runs the pod"):
        assert cluster.read("pods", "default")["job"]["spec"]["nodeName"] == guest
        lab.until(lambda: cluster.kubectl("logs", "job") == "at work\n", "the pod's output", 60)
        assert hypervisor.guests() == {SYSTEM, guest}
        assert len(hypervisor.volumes() - volumes_before) == 2  # its disk and its seed
    with subtests.test("its Node has the pool's labels and taints, and the guest's id"):
        assert node["metadata"]["labels"].items() >= LABELS.items()
        assert TAINT in node["spec"]["taints"]
        uuid = hypervisor.virsh("domuuid", guest).strip()
        assert node["spec"]["providerID"] == f"libvirt://{uuid}"
    with subtests.test("it joined with its own token, which is then revoked"):
        requesters = cluster.certificate_requesters() - requesters_before
        assert requesters == {f"system:bootstrap:{token['token-id']}"}
        lab.until(lambda: not cluster.tokens(), "the token to be revoked", 60)
    with subtests.test("the template promised a little less than the Node has"):
        real = amounts(node["status"]["allocatable"])
        shares = {name: float(n / real[name]) for name, n in estimate["allocatable"].items()}
        assert shares.keys() == real.keys()
        assert all(0.85 < share <= 1 for share in shares.values()), shares
        assert estimate["labels"].items() <= node["metadata"]["labels"].items()
    with subtests.test("doctor finds nothing wrong"):
        findings = release.command("doctor", "--timeout=2m")["findings"]
        assert [f for f in findings if f["severity"] != "note" and EMULATED not in str(f)] == []

    cluster.kubectl("delete", "pod", "job")
    lab.until(lambda: set(cluster.read("nodes")) == {SYSTEM}, "the Node to be deleted", 300)

    with subtests.test("nothing is left, and nothing else is gone"):
        assert hypervisor.guests() == {SYSTEM}
        assert hypervisor.volumes() == volumes_before
        assert cluster.tokens() == {}
    with subtests.test("the empty pool's template is what the kubelet reported"):
        learned = template(release)
        for part in ("capacity", "allocatable"):
            assert learned[part] == amounts(node["status"][part])
        assert learned["labels"].items() <= node["metadata"]["labels"].items()
    with subtests.test("the adapter had no trouble, and never logged the token"):
        assert alarms(release) == []
        assert token["token-secret"] not in str(release.log())


def alarms(release):
    """The adapter's warnings and errors, and the containers that have had to start again."""
    events = [e for e in release.log() if e["level"] != "info" and EMULATED not in str(e)]
    return events + [status for _, status in release.containers() if status["restartCount"]]


def template(release):
    (pool,) = release.command("status", POOL["name"])["pools"]
    capacity, allocatable, labels = (
        {name: entry["value"] for name, entry in pool["template"][part].items()}
        for part in ("capacity", "allocatable", "labels")
    )
    return {"capacity": amounts(capacity), "allocatable": amounts(allocatable), "labels": labels}


def amounts(resources):
    """A kubelet also lists each size of huge page, of which it has none."""
    return {name: parse_quantity(text) for name, text in resources.items() if text != "0"}
