"""A schedule on two running replicas."""

import json
import time
from datetime import UTC, datetime

import grpc
import pytest


def scheduled(start, seconds):
    cron = f"{datetime.fromtimestamp(start, UTC):%M %H %d %m} *"
    schedule = {"cron": cron, "duration": f"{seconds:.0f}s", "min": 3}
    return {"general": {"min": 1, "schedules": [schedule]}}


def minimum(adapter):
    return adapter.groups()["general"].minSize


def test_it_holds_on_every_replica_and_a_new_leader_ends_it_without_a_listing(make_adapter):
    start, rarely = time.time() // 60 * 60, {"interval": "1h"}
    leader = make_adapter(scheduled(start, 3600), reconcile=rarely)
    ids = leader.wait_running("general", 3)
    other = make_adapter(scheduled(start, 3600), reconcile=rarely)
    assert (minimum(leader), minimum(other)) == (3, 3)
    leader.stop()
    with pytest.raises(grpc.RpcError, match="below its min of 3 by the schedule"):
        other.delete("general", ids[0])

    other.configure(scheduled(start, time.time() + 6 - start))
    other.until(lambda: minimum(other) == 1, 60, "the schedule to end")
    assert other.ids("general") == ids
    other.delete("general", ids[0])
    history = json.loads(other.cli("history", "general", "-o", "json").stdout)["entries"]
    details = sorted(entry["detail"][:8] for entry in history if entry["action"] == "schedule")
    assert details == ["min is 1", "min is 3"]
