"""A commit that fails, or whose outcome is unknown, counts exactly once."""

import collections

import grpc
import pytest

from tests.faults.records import applied, assert_unbroken, begin_increase, increases
from tests.faults.wire import Wire
from tests.support.scripted import ScriptedBackend

FAULTS = {
    "transient": {"errorCode": 112, "errorLabels": ["TransientTransactionError"]},
    "closed": {"closeConnection": True},
    "applied": {"writeConcernError": {"code": 64, "errmsg": "replication timed out"}},
}


def failing_commits(mongo, fault, times=3):
    """More than once, since the driver hides a single failure."""
    return mongo.failing({"times": times}, failCommands=["commitTransaction"], **FAULTS[fault])


@pytest.mark.parametrize("fault", FAULTS)
def test_a_write_whose_commit_fails_counts_once(make_adapter, mongo, tmp_path, fault):
    backend = ScriptedBackend(tmp_path / "backend")
    backend.script("list", hold=True)
    adapter = make_adapter(
        {
            "single": {"max": 2},
            "batched": {"max": 100},
            "raised": {"min": 2, "driver": backend.driver},
        },
        offered=["single", "batched"],
        reconcile={"leaseDuration": "1m"},
    )

    # Deciding again would refuse it, since the first attempt has filled the pool.
    with failing_commits(mongo, fault):
        adapter.increase("single", 2)
    assert adapter.target("single") == 2
    assert increases(adapter.db, "single") == [2]
    adapter.wait_running("single", 2)

    # The reconciler's own write.
    with failing_commits(mongo, fault):
        backend.script("list")
        adapter.until(lambda: "raised" in adapter.groups())
    adapter.wait_running("raised", 2)
    assert len(applied(adapter.db, "raised", "review")) == 1
    assert sorted(backend.names("create")) == backend.machines()

    # Writes that wait together share a commit.
    with failing_commits(mongo, fault, times=4):
        calls = [begin_increase(adapter, "batched", delta) for delta in range(1, 9)]
        assert [call.code() for call in calls] == [grpc.StatusCode.OK] * 8
    assert increases(adapter.db, "batched") == list(range(1, 9))
    commits = collections.Counter(e["revision"] for e in applied(adapter.db, "batched", "increase"))
    assert max(commits.values()) > 1
    for pool in ("single", "batched", "raised"):
        assert_unbroken(adapter.db, pool)


def test_a_write_that_can_never_commit_is_unavailable_before_the_deadline(adapter, mongo):
    with failing_commits(mongo, "transient", times=10**6):
        assert begin_increase(adapter, "general", 2).code() is grpc.StatusCode.UNAVAILABLE
    adapter.increase("general", 1)
    assert increases(adapter.db, "general") in ([1], [1, 2])  # an attempt may have been under way
    assert_unbroken(adapter.db, "general")


def test_a_caller_that_hangs_up_mid_write_leaves_all_or_nothing(make_adapter, mongo):
    with Wire(mongo.members[0]) as wire:
        adapter = make_adapter(mongo={"uri": wire.uri})
        with wire.holding_commit("pools", "machines"):
            committing = begin_increase(adapter, "general", 2)
            wire.wait_held()
            queued = begin_increase(adapter, "general", 4)
            assert adapter.target("general") == 0
            assert committing.cancel()
            assert queued.cancel()
            assert adapter.target("general") == 0
        adapter.increase("general", 1)
        assert increases(adapter.db, "general") in ([1, 2], [1, 2, 4])
        adapter.wait_running("general", sum(increases(adapter.db, "general")))
        assert_unbroken(adapter.db, "general")
        assert "crashed" not in adapter.log()
