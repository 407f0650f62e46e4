"""A real autoscaler's loop over 1,000 idle nodes, and our share of it."""

import sys
from collections import Counter
from urllib.request import ProxyHandler, build_opener

from prometheus_client.parser import text_string_to_metric_families

from tests.benchmarks.goals import Row, ask, loop_requests
from tests.benchmarks.scene import provider_id, scene, timed
from tests.cluster.autoscaler import Autoscaler, binaries
from tests.support.control_plane import ControlPlane

LOOPS = 8
CALLS = "autoscaler_adapter_rpc_duration_seconds"
LOOP = "cluster_autoscaler_function_duration_seconds"


def totals(address):
    with build_opener(ProxyHandler({})).open(f"http://{address}/metrics") as reply:
        families = text_string_to_metric_families(reply.read().decode())
    found = Counter()
    for sample in (sample for family in families for sample in family.samples):
        if sample.labels.get("function", "main") == "main":
            found[sample.name] += sample.value
    return found


def real_loop(mongo):
    if not binaries():
        print("real_loop needs a binary on PATH or in CLUSTER_AUTOSCALER", file=sys.stderr)
        return
    with scene(mongo, {f"pool-{n}": 100 for n in range(10)}) as world:
        adapter = world.start().adapter
        kube = world.stack.enter_context(ControlPlane(world.folder))
        for pool, names in world.names.items():
            for name in names:
                kube.add_node(name, provider_id(pool, name))
        for binary in binaries():
            autoscaler = Autoscaler(
                binary,
                world.folder,
                kube.kubeconfig,
                {"address": adapter.address},
                v=4,
                scan_interval="3s",
                scale_down_unneeded_time="1h",
            )
            world.stack.callback(autoscaler.spawn().kill)
            samples = []
            for loops in (3, LOOPS):
                autoscaler.wait_loops(loops)
                begun = totals(autoscaler.address)[f"{LOOP}_count"]
                autoscaler.until(lambda: totals(autoscaler.address)[f"{LOOP}_count"] > begun)  # noqa: B023
                samples.append(totals(autoscaler.address) + totals(adapter.http_address))
            autoscaler.kill()
            spent = samples[1] - samples[0]
            loop, calls, inside = (
                spent[name] / spent[f"{LOOP}_count"]
                for name in (f"{LOOP}_sum", f"{CALLS}_count", f"{CALLS}_sum")
            )
            requests = loop_requests(world)
            round_trip = timed(ask, world.client, requests) / (5 * len(requests))
            yield Row(
                f"{binary.name}: inside our {calls:,.0f} calls / its loop", inside, loop, None
            )
            yield Row("The same with transport, estimated", calls * round_trip, loop, None)
