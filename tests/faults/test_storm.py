"""100 racing writes on two replicas, while a replica and the MongoDB primary fail.

The pools are either all scripts, which make machines under our names, or all groups.
"""

import collections
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
from grpc import StatusCode

from tests.faults.records import applied, assert_unbroken, begin_increase, increases, leads
from tests.support import group_server
from tests.support.adapter import Adapter, status_of
from tests.support.mongo import ReplicaSet
from tests.support.process import Process
from tests.support.scripted import ScriptedBackend
from tests.support.stored import audited
from tests.support.waiting import until

POOLS = ("a", "b", "c", "d")
MAX = 100
SEEDS = 4  # for `make soak`
# gRPC cancels a call that arrives just as a replica starts or stops handing its clients over.
IN_DOUBT = (StatusCode.UNAVAILABLE, StatusCode.DEADLINE_EXCEEDED, StatusCode.CANCELLED)
FAULTS = {"killed": (Process.kill, Process.spawn), "frozen": (Process.freeze, Process.thaw)}


@dataclass
class Write:
    """No two are alike, so each can be found in history."""

    pool: str
    delta: int = 0
    machine: str = ""
    refusal: StatusCode | None = None
    answer: StatusCode | None = None

    def send(self, adapter):
        if self.delta:
            self.answer = begin_increase(adapter, self.pool, self.delta).code()
        else:
            names = [self.machine, "stranger"] if self.refusal else [self.machine]
            ids = [f"scripted://{name}" for name in names]
            self.answer = status_of(lambda: adapter.delete(self.pool, *ids))


def writes_to(pool):
    return [
        *(Write(pool, delta=delta) for delta in range(1, 8)),
        *(Write(pool, machine=f"{pool}-{n}") for n in range(13)),
        *(Write(pool, machine=f"{pool}-{n}", refusal=StatusCode.NOT_FOUND) for n in (13, 14, 15)),
        *(Write(pool, delta=MAX + n, refusal=StatusCode.OUT_OF_RANGE) for n in (1, 2)),
    ]


@pytest.fixture(scope="module")
def three_members(tmp_path_factory):
    with ReplicaSet(tmp_path_factory.mktemp("mongo"), members=3) as replica_set:
        yield replica_set


def healthy(mongo):
    status = mongo.primary().command_directly("replSetGetStatus")
    return sorted(member["state"] for member in status["members"]) == [1, 2, 2]


STORMS = [
    pytest.param(
        kind, fault, seed, marks=() if (fault, seed) == ("killed", 0) else pytest.mark.soak
    )
    for seed in range(SEEDS)
    for fault in FAULTS
    for kind in ("machines", "groups")
]


@pytest.mark.parametrize(("kind", "fault", "seed"), STORMS)
def test_a_storm_loses_no_write_deletes_only_on_request_and_makes_none_twice(
    tmp_path, three_members, request, record_property, kind, fault, seed
):
    mongo, chance = three_members, random.Random(seed)
    fail, recover = FAULTS[fault]
    until(lambda: healthy(mongo), 60)
    db = mongo.new_database()
    seeded = {pool: [f"{pool}-{n}" for n in range(18)] for pool in POOLS}
    if kind == "groups":
        backends = {pool: group_server.Group(seeded[pool]) for pool in POOLS}
        for group in backends.values():
            request.addfinalizer(group.close)
    else:
        backends = {pool: ScriptedBackend(tmp_path / pool, seeded[pool]) for pool in POOLS}
    pools = {pool: {"max": MAX, "driver": backends[pool].driver} for pool in POOLS}
    settings = {
        "mongo": {"uri": mongo.uri, "database": db.name},
        # A write to a group whose outcome is unknown is sent again after `lostAfter`.
        "reconcile": {"interval": "1s", "lostAfter": "5s" if kind == "groups" else "1m"},
        "env": group_server.install(tmp_path),
    }
    adapters = [Adapter(tmp_path, pools, name=f"adapter-{n}", **settings) for n in range(2)]
    for adapter in adapters:
        request.addfinalizer(adapter.close)
        adapter.start()
    leader, follower = sorted(adapters, key=leads, reverse=True)

    writes = [write for pool in POOLS for write in writes_to(pool)]
    chance.shuffle(writes)
    primary = mongo.primary()
    # Each falls just before that write is sent, while the seven before it are in flight.
    victims = dict(zip(chance.sample(range(20, 60), 2), (leader, primary), strict=True))
    leader_down = threading.Event()

    def send(number):
        if victim := victims.get(number):
            if victim is leader:
                leader_down.set()
            fail(victim)
        writes[number].send(follower if leader_down.is_set() else adapters[number % 2])

    try:
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(send, range(80)))
            until(lambda: status_of(follower.refresh) is StatusCode.OK and leads(follower), 60)
            recover(leader)
            until(lambda: status_of(leader.refresh) is StatusCode.OK, 60)
            leader_down.clear()
            list(threads.map(send, range(80, 100)))
    finally:
        recover(primary)

    answers = collections.Counter(write.answer.name for write in writes)
    for part in (writes[:20], writes[80:]):
        assert any(write.answer is StatusCode.OK for write in part), answers

    def converged(pool):
        record, machines = audited(db, pool)
        return record["dsChecksum"] == record["csChecksum"] and all(
            machine.get("createdAt") for machine in machines
        )

    until(lambda: all(map(converged, POOLS)), 60, "every pool to converge")
    for pool, backend in backends.items():
        deleted = check_history(db, pool, [write for write in writes if write.pool == pool])
        asked = {m["name"] for entry in applied(db, pool, "increase") for m in entry["machines"]}
        if kind == "groups":
            created, ended = set(backend.launched), set(backend.ended)
            assert len(created) == len(asked)
        else:
            created, ended = set(backend.names("create")), set(backend.names("delete"))
            assert created == asked
        assert ended == deleted
        expected = sorted(set(seeded[pool]) - deleted | created)
        assert backend.machines() == expected
        for adapter in adapters:
            ids = adapter.wait_running(pool, len(expected))
            assert ids == [f"scripted://{name}" for name in expected]
    for adapter in adapters:
        assert "crashed" not in adapter.log()
    counts = ", ".join(f"{count} {answer}" for answer, count in answers.most_common())
    record_property("summary", f"storm {seed} on {kind}, {fault}: {counts}")


def check_history(db, pool, writes):
    """Returns the backend's names of the machines whose deletion was requested."""
    assert_unbroken(db, pool)
    machines = [machine for entry in applied(db, pool, "delete") for machine in entry["machines"]]
    deleted = [machine["providerID"].removeprefix("scripted://") for machine in machines]
    recorded = collections.Counter([*increases(db, pool), *deleted])
    for write in writes:
        times = recorded.pop(write.delta or write.machine, 0)
        assert write.answer in (write.refusal or StatusCode.OK, *IN_DOUBT), write
        if write.refusal:
            assert times == 0, write
        elif write.answer is StatusCode.OK:
            assert times == 1, write
        else:
            assert times <= 1, write
    assert not recorded, "nobody asked for these"
    return set(deleted)
