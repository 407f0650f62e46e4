"""Several replicas on one database: one reconciles, and another takes over."""

import pymongo
import pytest

from tests.faults.records import assert_unbroken, begin_increase, increases, leads, wait_listings
from tests.faults.wire import Wire
from tests.support.adapter import Adapter
from tests.support.mongo import ReplicaSet
from tests.support.scripted import ScriptedBackend
from tests.support.stored import audited

SHORT = {"leaseDuration": "2s"}
# With these, only an event can explain that something happens within a test.
NEVER = {"interval": "1h", "leaseDuration": "1h", "lostAfter": "1h"}


@pytest.fixture
def backend(tmp_path):
    return ScriptedBackend(tmp_path / "backend", ["old"])


@pytest.fixture
def pools(backend):
    return {"general": {"driver": backend.driver}}


@pytest.fixture
def wire(mongo):
    with Wire(mongo.members[0]) as wire:
        yield wire


def callers(backend, *verbs):
    return {call["ppid"] for verb in verbs for call in backend.calls(verb)}


def test_a_write_on_a_follower_wakes_the_leader_and_a_clean_stop_hands_over_at_once(
    make_adapter, pools, backend
):
    leader, follower = (make_adapter(pools, reconcile=NEVER) for _ in range(2))
    follower.increase("general", 2)
    assert follower.wait_running("general", 3) == leader.wait_running("general", 3)
    assert callers(backend, "list", "create") == {leader.popen.pid}

    assert leader.stop() == 0
    follower.increase("general", 1)
    follower.wait_running("general", 4)
    assert backend.calls("create")[-1]["ppid"] == follower.popen.pid


def test_the_next_leader_finishes_a_killed_leaders_create_under_the_same_name(
    make_adapter, pools, backend
):
    leader, follower = (make_adapter(pools, reconcile=SHORT) for _ in range(2))
    backend.script("create", hold=True)
    leader.increase("general", 1)
    [name] = leader.until(lambda: backend.names("create"))
    leader.kill()

    follower.until(lambda: follower.popen.pid in callers(backend, "create"))
    backend.script("create")
    follower.wait_running("general", 2)
    assert backend.machines() == sorted([name, "old"])


def test_a_thawed_leader_writes_nothing_to_mongodb_or_a_backend(make_adapter, pools, backend, wire):
    leader = make_adapter(pools, reconcile=SHORT, mongo={"uri": wire.uri})
    follower = make_adapter(pools, reconcile=SHORT)
    # It will wake to an outcome to store, and to a create and a delete that are due.
    backend.script("create", hold=True)
    leader.increase("general", 1)
    leader.until(lambda: backend.calls("create"))
    leader.freeze()
    backend.script("create")
    follower.wait_running("general", 2)
    follower.until(lambda: leads(follower))
    backend.script("create", hold=True)
    backend.script("delete", hold=True)
    follower.increase("general", 1)
    follower.delete("general", "scripted://old")
    follower.until(lambda: backend.calls("delete"))

    sent, called = len(wire.commands), len(backend.calls())
    leader.thaw()
    leader.until(lambda: "lost the lease" in leader.log())
    leader.refresh()
    wait_listings(follower, backend)
    backend.script("create")
    backend.script("delete")
    assert leader.wait_running("general", 2) == follower.wait_running("general", 2)

    writers = {call["ppid"] for call in backend.calls()[called:] if call["verb"] != "list"}
    assert leader.popen.pid not in writers
    commits = [command for command in wire.commands[sent:] if "commitTransaction" in command]
    assert not any(map(wire.written, commits))
    assert leads(follower)


def test_a_leader_whose_lease_was_taken_early_cannot_commit(make_adapter, pools, backend):
    """As when its clock stood still, so that it believes its term to be running."""
    leader = make_adapter(pools, reconcile={"leaseDuration": "1h"})
    leader.db.leases.update_one({}, {"$set": {"token": "another", "holder": "another"}})
    backend.add("newcomer")
    leader.until(lambda: "lost the lease" in leader.log() or leader.target("general") == 2)
    assert audited(leader.db, "general")[0]["desiredCount"] == 1


def stop_inside_a_transaction(leader, follower, backend, wire, stop):
    """The transaction holds the pool and the lease. Its commit arrives after the takeover."""
    with wire.holding_commit("pools", "leases"):
        backend.add("fleeting")
        wire.wait_held()
        stop(leader)
        backend.remove("fleeting")
        # Left to MongoDB, the locks would outlast this wait.
        follower.until(lambda: leads(follower), timeout=30)
        follower.increase("general", 1)
        follower.wait_running("general", 2)
    assert not follower.db.history.find_one({"machines.name": "fleeting"})
    assert_unbroken(follower.db, "general")


@pytest.mark.parametrize(
    "stop", [Adapter.freeze, pytest.param(Adapter.kill, marks=pytest.mark.soak)]
)
def test_a_leader_that_stops_inside_a_transaction_is_replaced(
    make_adapter, pools, backend, wire, stop
):
    leader = make_adapter(pools, reconcile=SHORT, mongo={"uri": wire.uri})
    follower = make_adapter(pools, reconcile=SHORT)
    stop_inside_a_transaction(leader, follower, backend, wire, stop)


def test_a_user_with_only_read_write_can_end_a_dead_leaders_transaction(tmp_path, pools, backend):
    key = tmp_path / "key"
    key.write_text("dummydummydummy")
    key.chmod(0o600)
    with (
        ReplicaSet(tmp_path, arguments=[f"--keyFile={key}"]) as mongo,
        Wire(mongo.members[0]) as wire,
    ):
        mongo.client.admin.command("createUser", "root", pwd="dummy", roles=["root"])
        with pymongo.MongoClient(mongo.uri, username="root", password="dummy") as root:
            roles = [{"role": "readWrite", "db": "autoscaler"}]
            root.admin.command("createUser", "adapter", pwd="dummy-password", roles=roles)
        uris = [uri.replace("//", "//adapter:dummy-password@") for uri in (wire.uri, mongo.uri)]
        leader, follower = (
            Adapter(tmp_path, pools, name=f"adapter-{n}", reconcile=SHORT, mongo={"uri": uri})
            for n, uri in enumerate(uris)
        )
        try:
            stop_inside_a_transaction(leader.start(), follower.start(), backend, wire, Adapter.kill)
        finally:
            leader.close()
            follower.close()


def test_a_follower_that_dies_inside_a_write_does_not_lock_the_pool(make_adapter, pools, wire):
    leader = make_adapter(pools)
    follower = make_adapter(pools, mongo={"uri": wire.uri})
    with wire.holding_commit("pools"):
        lost = begin_increase(follower, "general", 2)
        wire.wait_held()
        follower.kill()
        leader.increase("general", 1)
    assert lost.exception()
    leader.wait_running("general", 2)
    assert increases(leader.db, "general") == [1]


def test_replicas_whose_configs_differ_delete_nothing(make_adapter, pools, backend, tmp_path):
    dropped, added = (ScriptedBackend(tmp_path / name, [name]) for name in ("dropped", "added"))
    old = make_adapter(pools | {"dropped": {"driver": dropped.driver}})
    new_pools = {"general": pools["general"] | {"max": 1}, "added": {"driver": added.driver}}
    new = make_adapter(new_pools, offered=["general"])
    assert set(new.groups()) == {"general"}  # the leader has never listed the other
    old.increase("general", 2)
    machines = new.wait_running("general", 3)

    # The rollout goes forward, and then back.
    old.restart()
    new.until(lambda: "added" in new.groups())
    old.increase("dropped", 1)
    wait_listings(new, backend)
    assert dropped.machines() == ["dropped"]
    assert new.stop() == 0
    old.wait_running("dropped", 2)

    assert old.ids("general") == machines
    assert added.machines() == ["added"]
    for name, its_backend in (("general", backend), ("dropped", dropped), ("added", added)):
        assert not its_backend.calls("delete")
        assert_unbroken(old.db, name)
