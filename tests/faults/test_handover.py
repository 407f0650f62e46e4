"""A client that keeps one connection to a Service, as the autoscaler does, and cut-off replicas."""

import json
from contextlib import ExitStack

import grpc
import pytest

from autoscaler_adapter._pb import externalgrpc_pb2 as pb
from autoscaler_adapter._pb.externalgrpc_pb2_grpc import CloudProviderStub
from tests.support.adapter import status_of
from tests.support.proxy import Proxy, through
from tests.support.waiting import until


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def network(stack, mongo):
    return stack.enter_context(Proxy(mongo.members[0].address))


def behind_a_service(stack, *replicas):
    service = stack.enter_context(Proxy(*(replica.address for replica in replicas)))
    channel = grpc.insecure_channel(service.address, [("grpc.enable_http_proxy", 0)])
    return service, CloudProviderStub(stack.enter_context(channel))


def refreshes(client):
    return status_of(lambda: client.Refresh(pb.RefreshRequest(), timeout=2)) == grpc.StatusCode.OK


def test_a_cut_off_replica_hands_its_client_over_and_doctor_names_it(
    make_adapter, mongo, network, stack
):
    cut_off, other = make_adapter(mongo=through(network)), make_adapter()
    service, client = behind_a_service(stack, cut_off, other)
    until(lambda: refreshes(client))
    cut_off.until(lambda: other.db.replicas.count_documents({}) == 2)
    assert service.dialed == [cut_off.address]

    network.silent.add(mongo.members[0].address)
    cut_off.until(lambda: not refreshes(client))
    cut_off.until(lambda: refreshes(client), 60)
    client.NodeGroupIncreaseSize(pb.NodeGroupIncreaseSizeRequest(id="general", delta=1), timeout=10)
    other.wait_running("general", 1)

    def named():
        findings = json.loads(other.cli("doctor", "-o", "json").stdout)["findings"]
        return f"-{cut_off.popen.pid} has not reported" in str(findings)

    other.until(named, 60)
    assert refreshes(client)
    assert service.dialed == [cut_off.address, other.address]


def test_reads_answer_while_every_replica_hands_over_and_clients_stay_afterwards(
    make_adapter, mongo, network, stack
):
    replicas = [make_adapter(mongo=through(network)) for _ in range(2)]
    service, client = behind_a_service(stack, *replicas)

    failures = []

    def reading_until(condition):
        def read():
            try:
                assert client.NodeGroups(pb.NodeGroupsRequest(), timeout=10).nodeGroups
            except grpc.RpcError as error:
                failures.append(error.code())
            return condition()

        until(read, 60)

    reading_until(lambda: True)
    network.silent.add(mongo.members[0].address)
    reading_until(lambda: len(service.dialed) >= 4)
    network.silent.clear()
    reading_until(lambda: all("keeping clients again" in r.log() for r in replicas))
    assert refreshes(client)
    # gRPC cancels a call that arrives just as its listener is replaced. Each replica does so twice.
    assert failures == [grpc.StatusCode.CANCELLED] * min(len(failures), 4)
    assert [replica.stop() for replica in replicas] == [0, 0]


def test_a_second_process_cannot_share_the_port(adapter, make_adapter):
    result = make_adapter(start=False, grpc={"address": adapter.address}).cli("serve")
    assert result.returncode == 1
    assert f"cannot listen on {adapter.address}" in result.stderr
    assert "change grpc.address" in result.stderr
