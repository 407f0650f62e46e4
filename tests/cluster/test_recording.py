"""Watches what a real autoscaler sends. `make record` keeps it for contract/test_replay.py."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

from tests.support import recording
from tests.support.process import free_port

# A method, and a word that its request must hold. The first such request is kept.
EXPECTED = [
    "Refresh",
    "NodeGroups",
    "NodeGroupForNode idle-1",
    "NodeGroupForNode control-plane",
    "NodeGroupTargetSize idle",
    "NodeGroupTargetSize stuck",
    "NodeGroupNodes idle",
    "NodeGroupNodes stuck",
    "NodeGroupTemplateNodeInfo stuck",
    "NodeGroupGetOptions idle",
    "NodeGroupGetOptions stuck",
    "GPULabel",
    "GetAvailableGPUTypes",
    "PricingNodePrice stuck",
    "PricingPodPrice job-0",
    "NodeGroupIncreaseSize stuck",
    "NodeGroupDeleteNodes idle-1",
    "Cleanup",
]
FROM_1_36 = ["NodeGroupDecreaseTargetSize stuck"]


class Recorder(grpc.GenericRpcHandler):
    """Passes calls on to the adapter as bytes."""

    def __init__(self, channel):
        self._channel = channel
        self.requests = {}

    def service(self, details):
        def forward(request, context):
            for key in EXPECTED + FROM_1_36:
                method, _, word = key.partition(" ")
                if details.method == recording.SERVICE + method and word.encode() in request:
                    self.requests.setdefault(key, request.hex())
            try:
                return self._channel.unary_unary(details.method)(request, timeout=5)
            except grpc.RpcError as error:
                context.abort(error.code(), error.details())

        return grpc.unary_unary_rpc_method_handler(forward)


@pytest.fixture
def proxy():
    server = grpc.server(ThreadPoolExecutor(8))
    yield server
    server.stop(None)


def test_it_obeys_pool_options_gives_up_on_a_stuck_pool_and_makes_every_call(
    kube, make_adapter, proxy, autoscale, autoscaler_binary, tmp_path
):
    adapter = make_adapter(recording.pools(tmp_path), reconcile={"interval": "1s"})
    recorder = Recorder(adapter.channel)
    address = f"127.0.0.1:{free_port()}"
    proxy.add_generic_rpc_handlers([recorder])
    proxy.add_insecure_port(address)
    proxy.start()
    autoscaler = autoscale(
        adapter,
        cloud_config={"address": address},
        expander="price",
        max_node_provision_time="8s",
        # If the next loop follows a scale-up at once, its instances expire in the same loop as it
        # does. The autoscaler then deletes them and counts the scale-up as a success.
        frequent_loops_enabled="false",
        scale_down_unneeded_time="1h",  # so only the pool's own option can empty `idle`
    )

    needs = {"cpu": "1500m", "memory": "1Gi"}
    kube.add_pods("job", 2, needs, nodeSelector={"team": "batch"}, tolerations=[recording.TAINT])
    autoscaler.until(lambda: "Scale-up timed out" in autoscaler.log(), 60, "a scale-up to time out")
    autoscaler.until(lambda: adapter.target("stuck") == 0, 60, "the scale-up to be given up")
    autoscaler.until(lambda: not adapter.instances("idle"), 60, "the idle node to go")
    assert autoscaler.stop() == 0

    assert autoscaler.lost_loops() == []
    assert set(EXPECTED) - set(recorder.requests) == set()
    if folder := os.environ.get("RECORD_TO"):
        # The replay reads the release from this name, so name the binary like `…-1.36`.
        path = Path(folder, f"{autoscaler_binary.name}.json")
        path.write_text(json.dumps(recorder.requests, indent=2, sort_keys=True) + "\n")
