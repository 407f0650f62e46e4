"""What the fault tests ask of the stored records and of a replica."""

import itertools

from autoscaler_adapter._pb import externalgrpc_pb2 as pb
from tests.support.stored import audited

DEADLINE = 5  # the autoscaler's


def begin_increase(adapter, pool, delta):
    request = pb.NodeGroupIncreaseSizeRequest(id=pool, delta=delta)
    return adapter.stub.NodeGroupIncreaseSize.future(request, timeout=DEADLINE)


def applied(db, pool, action=None):
    """The changes in a pool's history, in order."""
    query = {"pool": pool, "outcome": "applied"} | ({"action": action} if action else {})
    return list(db.history.find(query).sort([("revision", 1), ("order", 1)]))


def increases(db, pool):
    return sorted(len(entry["machines"]) for entry in applied(db, pool, "increase"))


def assert_unbroken(db, pool):
    """Each change starts where the one before ended, and the last ends at what is stored."""
    record, _ = audited(db, pool)
    entries = [entry for entry in applied(db, pool) if entry["revision"] <= record["revision"]]
    assert entries[0]["before"]["desiredCount"] == 0
    for earlier, later in itertools.pairwise(entries):
        assert later["before"] == earlier["after"]
    totals = ("desiredCount", "dsChecksum", "csChecksum")
    assert entries[-1]["after"] == {key: record[key] for key in totals}


def leads(adapter):
    lease = adapter.db.leases.find_one() or {}
    return bool(lease.get("token")) and lease["holder"].endswith(f"-{adapter.popen.pid}")


def wait_listings(adapter, backend, count=3):
    """Give the reconciler the chance to do something wrong."""
    enough = len(backend.calls("list")) + count
    adapter.until(lambda: len(backend.calls("list")) >= enough, what="more listings")
