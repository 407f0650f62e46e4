"""A pool's whole life: a pending pod boots a guest, another replaces it, and nothing is left."""

import base64

import pytest

from autoscaler_adapter.util.quantity import parse_quantity
from tests.vm.cluster import is_ready
from tests.vm.images import PAUSE
from tests.vm.lab import SYSTEM
from tests.vm.release import libvirt_pool, merged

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
    replace={"outdated": True},
)
CONTAINER = {
    "name": "job",
    "image": PAUSE,
    "command": ["sh", "-c", "echo at work; exec sleep infinity"],
    "resources": {"requests": {"cpu": "500m", "memory": "1Gi"}},
}
JOB = {
    "apiVersion": "apps/v1",
    "kind": "Deployment",
    "metadata": {"name": "job"},
    "spec": {
        "selector": {"matchLabels": {"app": "job"}},
        "template": {
            "metadata": {"labels": {"app": "job"}},
            "spec": {
                "nodeSelector": LABELS,
                "tolerations": [TAINT],
                "terminationGracePeriodSeconds": 1,
                "containers": [CONTAINER],
            },
        },
    },
}


def test_a_pending_pod_boots_a_guest_which_is_replaced_and_leaves_nothing(lab, release, subtests):
    cluster, hypervisor = lab.cluster, lab.hypervisor
    volumes_before, requesters_before = hypervisor.volumes(), cluster.certificate_requesters()

    release.install({"config": {"pools": [POOL]}})
    lab.until(lambda: "described: " in str(release.log()), "the pool's description", 120)
    with subtests.test("the first install raises no alarm"):
        assert alarms(release) == []
    estimate = template(release)

    cluster.apply(JOB)
    first, first_token = next_guest(lab, known={SYSTEM})
    lab.ready_node(first)
    pod = running_pod(lab, first)
    node = cluster.read("nodes")[first]

    with subtests.test("the guest runs the pod"):
        lab.until(lambda: cluster.kubectl("logs", pod) == "at work\n", "the pod's output", 60)
        assert hypervisor.guests() == {SYSTEM, first}
        assert len(hypervisor.volumes() - volumes_before) == 2  # its disk and its seed
    with subtests.test("its Node has the pool's labels and taints, and the guest's id"):
        assert node["metadata"]["labels"].items() >= LABELS.items()
        assert TAINT in node["spec"]["taints"]
        uuid = hypervisor.virsh("domuuid", first).strip()
        assert node["spec"]["providerID"] == f"libvirt://{uuid}"
    with subtests.test("its token is revoked"):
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

    release.install({"config": {"pools": [merged(POOL, {"driver": {"disk": "20Gi"}})]}})
    release.hasten_config()
    second, second_token = next_guest(lab, known={SYSTEM, first})

    def untouched_until_ready():
        # In this order, so that what was seen of the old Node came before the new one was Ready.
        pods, nodes = cluster.read("pods", "default"), cluster.read("nodes")
        if not (second in nodes and is_ready(nodes[second])):
            assert not nodes[first]["spec"].get("unschedulable")
            assert "deletionTimestamp" not in pods[pod]["metadata"]

    lab.ready_node(second, meanwhile=untouched_until_ready)
    running_pod(lab, second)
    lab.until(lambda: first not in cluster.read("nodes"), f"the Node {first} to be deleted", 300)

    with subtests.test("one guest, with the larger disk, has replaced the first"):
        assert hypervisor.guests() == {SYSTEM, second}
        assert all(name.startswith(second) for name in hypervisor.volumes() - volumes_before)
        capacity = amounts(cluster.read("nodes")[second]["status"]["capacity"])
        assert capacity["ephemeral-storage"] > parse_quantity("19Gi")
    with subtests.test("each guest joined with a token of its own"):
        ids = {first_token["token-id"], second_token["token-id"]}
        assert len(ids) == 2
        requesters = cluster.certificate_requesters() - requesters_before
        assert requesters == {f"system:bootstrap:{token_id}" for token_id in ids}
    node = cluster.read("nodes")[second]

    # An annotation that the replacement left behind would keep this from happening.
    cluster.kubectl("delete", "deployment", "job")
    lab.until(lambda: set(cluster.read("nodes")) == {SYSTEM}, "the scale-down", 300)

    with subtests.test("nothing is left, and nothing else is gone"):
        assert hypervisor.guests() == {SYSTEM}
        assert hypervisor.volumes() == volumes_before
        assert cluster.tokens() == {}
    with subtests.test("the empty pool's template is what the kubelet reported"):
        learned = template(release)
        for part in ("capacity", "allocatable"):
            assert learned[part] == amounts(node["status"][part])
        assert learned["labels"].items() <= node["metadata"]["labels"].items()
    with subtests.test("the adapter had no trouble, and never logged a token"):
        assert alarms(release) == []
        log = str(release.log())
        assert first_token["token-secret"] not in log
        assert second_token["token-secret"] not in log


def next_guest(lab, known):
    """Wait for the adapter to make a guest. Returns its name, and the fields of its token."""
    (secret,) = lab.until(lab.cluster.tokens, "a bootstrap token", 240).values()
    (guest,) = lab.until(lambda: lab.hypervisor.guests() - known, "a guest", 180)
    return guest, {key: base64.b64decode(value).decode() for key, value in secret["data"].items()}


def running_pod(lab, guest):
    """Wait for the job's pod to run on that guest, and return its name."""

    def names():
        pods = lab.cluster.read("pods", "default", fieldSelector=f"spec.nodeName={guest}")
        return [name for name, pod in pods.items() if is_ready(pod)]

    (name,) = lab.until(names, f"the pod to run on {guest}", 240)
    return name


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
