"""A power pool through the real service. Its host's name and providerID come back at each boot."""

import grpc

from autoscaler_adapter._pb import externalgrpc_pb2 as pb
from tests.support.adapter import DEADLINE, status_of
from tests.support.rack import Rack


def delete_node(adapter, name):
    node = pb.ExternalGrpcNode(providerID=f"power://{name}", name=name)
    request = pb.NodeGroupDeleteNodesRequest(id="metal", nodes=[node])
    return status_of(lambda: adapter.stub.NodeGroupDeleteNodes(request, timeout=DEADLINE))


def test_a_late_delete_for_a_hosts_earlier_node_does_not_switch_it_off(make_adapter, tmp_path):
    rack = Rack(tmp_path, "a")
    rack.set("a", "on")
    adapter = make_adapter({"metal": {"driver": rack.driver}})
    assert adapter.groups()["metal"].maxSize == 1
    assert delete_node(adapter, "a") is grpc.StatusCode.OK
    adapter.wait_running("metal", 0)

    with rack.having("unreachable"):  # so the repeat comes between the request and the boot
        adapter.until(lambda: "ListFailing" in adapter.groups()["metal"].debug)
        adapter.increase("metal", 1)
        assert delete_node(adapter, "a") is grpc.StatusCode.OK
    assert adapter.wait_running("metal", 1) == ["power://a"]
    assert delete_node(adapter, "a") is grpc.StatusCode.FAILED_PRECONDITION
    adapter.restart()
    assert delete_node(adapter, "a") is grpc.StatusCode.FAILED_PRECONDITION
    placeholder = status_of(lambda: adapter.delete("metal", "power://a", reason="unregistered"))
    assert placeholder is grpc.StatusCode.FAILED_PRECONDITION
    assert (adapter.target("metal"), rack.switched("a")) == (1, ["off", "on"])


def test_neither_serve_nor_doctor_takes_an_unreachable_host_for_off(make_adapter, tmp_path):
    rack = Rack(tmp_path, "ab")
    rack.set("a", "on")
    adapter = make_adapter({"metal": {"driver": rack.driver}})
    rack.set("a", "unreachable")
    adapter.until(lambda: "NotRunning" in adapter.groups()["metal"].debug)
    report = adapter.cli("doctor", "-o", "json").stdout
    assert "a has no power state" in report
    assert "resize the group" not in report
    assert (adapter.ids("metal"), rack.on()) == (["power://a"], ["a"])
