"""A real autoscaler's loop over 1,000 idle nodes, and our share of it."""

import time
from collections import Counter
from urllib.request import ProxyHandler, build_opener

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.benchmarks.goals import Row
from tests.benchmarks.scene import provider_id, scene
from tests.cluster.autoscaler import Autoscaler, binaries
from tests.support.control_plane import ControlPlane

LOOPS = 3
SAMPLES = 200
FLAGS = {"scan_interval": "2s", "scale_down_unneeded_time": "1h", "profiling": "true"}
CALLS = "autoscaler_adapter_rpc_duration_seconds"
LOOP = "cluster_autoscaler_function_duration_seconds"


def get(address, path):
    with build_opener(ProxyHandler({})).open(f"http://{address}{path}") as reply:
        return reply.read().decode()


def totals(address):
    families = text_string_to_metric_families(get(address, "/metrics"))
    found = Counter()
    for sample in (sample for family in families for sample in family.samples):
        if sample.labels.get("function", "main") == "main":
            found[sample.name] += sample.value
    return found


def between_loops(autoscaler, adapter):
    """Both sides' totals, just after a loop has ended."""
    ended = totals(autoscaler.address)[f"{LOOP}_count"]
    autoscaler.until(lambda: totals(autoscaler.address)[f"{LOOP}_count"] > ended)
    return totals(autoscaler.address) + totals(adapter.http_address)


def share_in_calls(autoscaler):
    """Of the moments at which its stacks show a loop running, how many also show a call to us."""
    in_loop = in_call = 0
    while in_loop < SAMPLES:
        stacks = get(autoscaler.address, "/debug/pprof/goroutine?debug=1")
        if ").RunOnce" in stacks:
            in_loop += 1
            in_call += "(*cloudProviderClient)" in stacks
        time.sleep(0.03)
    return in_call / in_loop


def real_loop(mongo):
    if not binaries():
        pytest.skip("needs an autoscaler on PATH or in CLUSTER_AUTOSCALER")
    with scene(mongo, {f"pool-{n}": 100 for n in range(10)}) as world:
        adapter = world.start().adapter
        kube = world.stack.enter_context(ControlPlane(world.folder))
        for pool, names in world.names.items():
            for name in names:
                kube.add_node(name, provider_id(pool, name))
        for binary in binaries():
            cloud_config = {"address": adapter.address}
            autoscaler = Autoscaler(binary, world.folder, kube.kubeconfig, cloud_config, **FLAGS)
            world.stack.callback(autoscaler.spawn().kill)
            autoscaler.wait_loops(1)
            before = between_loops(autoscaler, adapter)
            autoscaler.wait_loops(LOOPS)
            spent = between_loops(autoscaler, adapter) - before
            share = share_in_calls(autoscaler)
            autoscaler.kill()
            loop, calls, inside = (
                spent[name] / spent[f"{LOOP}_count"]
                for name in (f"{LOOP}_sum", f"{CALLS}_count", f"{CALLS}_sum")
            )
            yield Row(f"{binary.name}: its {calls:,.0f} calls / its loop", share * loop, loop, None)
            yield Row("The part inside our handlers / its loop", inside, loop, None)
