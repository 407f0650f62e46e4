"""5,000 Nodes on a real API server, with join, learning and replacement on."""

import ssl
from collections import Counter

import httpx2
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.benchmarks.goals import Row, idle_rows, loop_reads
from tests.benchmarks.kubelets import Kubelets
from tests.benchmarks.scene import scene
from tests.support.control_plane import ControlPlane

POOLS = {f"pool-{n}": 500 for n in range(10)}
REPLACE = {"outdated": True, "maxAge": "30d", "unreadyFor": "10m"}
IDLE_FOR = 62  # two of the Node controller's idle rounds


def client_of(kube):
    """It keeps its connections, unlike `ControlPlane.request`."""
    [user] = yaml.safe_load(kube.kubeconfig.read_text())["users"]
    tls = ssl.create_default_context(cafile=kube.ca_path)
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    headers = {"Authorization": f"Bearer {user['user']['token']}"}
    return httpx2.Client(
        base_url=kube.url, headers=headers, verify=tls, timeout=60, trust_env=False
    )


def requests_seen(http):
    """By the API server, by resource and verb: those that have ended, and the open watches."""
    seen = Counter()
    names = ("apiserver_request_total", "apiserver_longrunning_requests")
    lines = (line for line in http.get("/metrics").text.splitlines() if line.startswith(names))
    for family in text_string_to_metric_families("\n".join(lines)):
        for sample in family.samples:
            labels = sample.labels
            seen[labels["resource"], labels["subresource"], labels["verb"]] += int(sample.value)
    return seen


def writes(seen):
    """To what the adapter may write to. The kubelets write to the subresource `status`."""
    return sum(
        count
        for (resource, subresource, verb), count in seen.items()
        if resource in ("nodes", "pods", "secrets", "events")
        and subresource != "status"
        and verb not in ("GET", "LIST", "WATCH")
    )


def in_cluster(mongo):
    with scene(mongo, POOLS) as world:
        kube = world.stack.enter_context(ControlPlane(world.folder, scheduler=False))
        http = world.stack.enter_context(client_of(kube))
        kubelets = Kubelets(http, world.names)
        kubelets.register()
        world.adapter.configure(
            kubernetes={"kubeconfig": str(kube.kubeconfig)},
            defaults={"join": {"method": "kubeadm", "server": kube.url}, "replace": REPLACE},
        )
        at_start = requests_seen(http)
        world.secure().start()
        learned = {"action": "template", "detail": {"$regex": "^learned from Nodes"}}
        world.adapter.until(lambda: len(world.db.history.distinct("pool", learned)) == len(POOLS))

        times = loop_reads(world, world.client, world.baseline())
        title = "One loop's reads over mutual TLS, with join, learning and replacement on"
        yield Row(f"{title} / a TLS server that does nothing", *times, 1.1)

        before = requests_seen(http)
        yield from idle_rows(mongo, {"5,000 Nodes": world}, IDLE_FOR, kubelets.report)
        after = requests_seen(http)
        yield Row("Idle, 5,000 Nodes: writes to the API server", writes(after - before), 0, 1, "")
        since_start = after - at_start
        assert since_start["nodes", "", "WATCH"], "the API server does not show our watches"
        on_pods = since_start["pods", "", "WATCH"] + since_start["pods", "", "LIST"]
        yield Row("Idle, 5,000 Nodes: watches and lists of pods", on_pods, 0, 1, "")
