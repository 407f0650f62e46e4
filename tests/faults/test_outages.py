"""MongoDB is frozen, away, or not there at the start."""

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from autoscaler_adapter._pb import externalgrpc_pb2 as pb
from tests.faults.records import DEADLINE, assert_unbroken, begin_increase, increases
from tests.support.adapter import Adapter, status_of
from tests.support.mongo import SET_NAME, Member, ReplicaSet
from tests.support.process import listening
from tests.support.scripted import ScriptedBackend

OK, UNAVAILABLE = grpc.StatusCode.OK, grpc.StatusCode.UNAVAILABLE
KUBERNETES_GRACE = 30


@pytest.fixture(scope="module")
def own_mongo(tmp_path_factory):
    with ReplicaSet(tmp_path_factory.mktemp("mongo")) as replica_set:
        yield replica_set


def health(adapter):
    reply = health_pb2_grpc.HealthStub(adapter.channel).Check(
        health_pb2.HealthCheckRequest(), timeout=30, wait_for_ready=True
    )
    return reply.ServingStatus.Name(reply.status)


@pytest.mark.parametrize(
    ("fail", "recover"),
    [(Member.freeze, Member.thaw), (Member.kill, Member.restart)],
    ids=["frozen", "away"],
)
def test_without_mongodb_reads_answer_and_writes_are_unavailable_until_it_is_back(
    tmp_path, own_mongo, request, fail, recover
):
    [mongod] = own_mongo.members
    backend = ScriptedBackend(tmp_path / "backend", ["old"])
    # More pools than Motor has threads, so that calls queue for one.
    others = [f"pool-{n}" for n in range(6)]
    pools = {"general": {"driver": backend.driver}} | {name: {} for name in others}
    settings = {
        "mongo": {"uri": own_mongo.uri, "database": own_mongo.new_database().name},
        "reconcile": {"leaseDuration": "15s"},
        "env": {"MOTOR_MAX_WORKERS": "3"},
    }
    adapter, leaving = (Adapter(tmp_path, pools, name=n, **settings) for n in ("stays", "leaves"))
    for replica in (adapter, leaving):
        request.addfinalizer(replica.close)
        replica.start()

    fail(mongod)
    try:
        leaving.popen.terminate()
        calls = [begin_increase(adapter, pool, 2) for pool in ("general", *others)]
        calls.append(adapter.stub.Refresh.future(pb.RefreshRequest(), timeout=DEADLINE))
        hurried = adapter.stub.Refresh.future(pb.RefreshRequest(), timeout=DEADLINE / 2)
        for call in (hurried, *calls):
            assert call.code() is UNAVAILABLE
            assert "MongoDB" in call.details()
        assert adapter.ids("general") == ["scripted://old"]
        assert adapter.target("general") == 1
        assert adapter.group_for("scripted://old") == "general"
        assert health(adapter) == "SERVING"
        assert leaving.popen.wait(KUBERNETES_GRACE) == 0
        assert "Traceback" not in leaving.log()
    finally:
        recover(mongod)

    adapter.until(lambda: status_of(adapter.refresh) is OK)
    adapter.increase("general", 1)
    assert increases(adapter.db, "general") in ([1], [1, 2])
    adapter.wait_running("general", 1 + sum(increases(adapter.db, "general")))
    assert_unbroken(adapter.db, "general")
    assert not backend.calls("delete")


def test_a_replica_that_starts_before_mongodb_waits_for_it(tmp_path, request):
    mongod = Member(tmp_path, "mongod")
    request.addfinalizer(mongod.kill)
    mongo = {"uri": f"mongodb://{mongod.address}/?directConnection=true"}
    adapter, leaving = (
        Adapter(tmp_path, {"general": {"min": 1}}, name=name, mongo=mongo)
        for name in ("stays", "leaves")
    )
    for replica in (adapter, leaving):
        request.addfinalizer(replica.close)
        replica.spawn()

    assert health(adapter) == health(leaving) == "NOT_SERVING"
    assert status_of(adapter.groups) is UNAVAILABLE
    assert status_of(lambda: adapter.instances("general")) is UNAVAILABLE
    assert status_of(lambda: adapter.group_for("any://node")) is UNAVAILABLE
    assert status_of(lambda: adapter.increase("general", 1)) is UNAVAILABLE
    leaving.popen.terminate()

    # A member with no config yet, as in every restart's first moments, is not a standalone server.
    mongod.spawn().until(lambda: listening(mongod.port))
    adapter.until(lambda: "rs.initiate()" in adapter.log())
    members = [{"_id": 0, "host": mongod.address}]
    mongod.command_directly("replSetInitiate", {"_id": SET_NAME, "members": members})

    adapter.until(lambda: health(adapter) == "SERVING")
    adapter.until(adapter.groups)
    adapter.wait_running("general", 1)
    assert leaving.popen.wait(KUBERNETES_GRACE) == 0
