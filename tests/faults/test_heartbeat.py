"""What real replicas report about themselves, and when."""

import json
import time

import pytest

from autoscaler_adapter._pb import externalgrpc_pb2 as pb
from tests.support.mongo import ReplicaSet
from tests.support.prometheus import get
from tests.support.scripted import ScriptedBackend

# Python imports this at start. It moves the wall clock by the seconds in the file beside it.
SITE = """
import pathlib, time
real, offset = time.time, pathlib.Path(__file__).with_name("offset")
time.time = lambda: real() + float(offset.read_text())
"""


class Clock:
    def __init__(self, folder):
        folder.mkdir()
        (folder / "sitecustomize.py").write_text(SITE)
        self._folder, self.env = folder, {"PYTHONPATH": str(folder)}
        self.set(0)

    def set(self, offset):
        (self._folder / "draft").write_text(str(offset))
        (self._folder / "draft").replace(self._folder / "offset")


@pytest.fixture
def clock(tmp_path):
    return Clock(tmp_path / "clock")


def report(adapter):
    return adapter.db.replicas.find_one() or {}


def page(adapter):
    return get(adapter.http_address, "/metrics")[1].replace('cluster="test"', "")


def test_two_installs_that_share_a_database_are_a_problem_once_no_rollout_explains_it(
    make_adapter, clock
):
    pools = {"general": {}, "same": {}}
    ours = make_adapter(pools, env=clock.env)
    theirs = make_adapter(pools | {"general": {"driver": {"bootTime": "1s"}}}, env=clock.env)
    ours.until(lambda: ours.db.replicas.count_documents({}) == 2)
    assert "ConfigMismatch" not in str(ours.status()["conditions"])

    clock.set(11 * 60)
    ours.until(lambda: 'type="ConfigMismatch"} 1' in page(ours), 60)
    findings = json.loads(ours.cli("doctor", "-o", "json").stdout)["findings"]
    [finding] = [f for f in findings if "differ in the settings of general" in str(f)]
    assert finding["severity"] == "problem"
    assert all(f"-{replica.popen.pid}" in str(finding) for replica in (ours, theirs))

    theirs.configure(pools)
    ours.until(lambda: "ConfigMismatch" not in str(ours.status()["conditions"]))


def test_a_hanging_create_is_reported_until_it_ends(make_adapter, tmp_path):
    backend = ScriptedBackend(tmp_path / "backend")
    adapter = make_adapter({"general": {"driver": backend.driver}})
    backend.script("create", hold=True)
    adapter.increase("general", 1)

    def creates():
        return [call for call in report(adapter).get("calls", []) if call["verb"] == "create"]

    [call] = adapter.until(creates)
    assert (call["pool"], {call["machine"]}) == ("general", set(backend.names("create")))
    assert 0 < time.time() - call["startedAt"] < 60
    backend.script("create")
    adapter.until(lambda: not creates())


def test_a_slow_listing_waits_for_the_regular_report(make_adapter, tmp_path):
    backend = ScriptedBackend(tmp_path / "backend")
    adapter = make_adapter({"general": {"driver": backend.driver}})
    before = adapter.until(lambda: report(adapter))
    backend.script("list", hold=True)
    after = adapter.until(lambda: (now := report(adapter)).get("calls") and now)
    backend.script("list")
    assert [call["verb"] for call in after["calls"]] == ["list"]
    assert after["aliveUntil"] - before["aliveUntil"] > 8


@pytest.mark.parametrize("step", [-3600, 3600])
def test_a_step_of_the_wall_clock_neither_stalls_nor_hurries_the_heartbeat(
    make_adapter, clock, step
):
    adapter = make_adapter(env=clock.env)
    adapter.refresh()
    before = adapter.until(lambda: (now := report(adapter)).get("lastRefreshAt") and now)
    clock.set(step)
    adapter.stub.Refresh(pb.RefreshRequest())  # with no deadline, since gRPC's clock has not moved
    after = adapter.until(lambda: (now := report(adapter)) != before and now)
    assert 8 < after["aliveUntil"] - step - before["aliveUntil"] < 60


def test_a_full_disk_shows_in_the_metrics_until_writes_work_again(make_adapter, tmp_path):
    with ReplicaSet(tmp_path) as mongo:
        adapter = make_adapter(mongo={"uri": mongo.uri})
        assert "mongodb_up{} 1" in page(adapter)
        with mongo.failing("alwaysOn", failCommands=["update", "insert"], errorCode=14031):
            adapter.until(lambda: 'type="MongoFailing"} 1' in page(adapter))
            assert "mongodb_up{} 0" in page(adapter)
        adapter.until(lambda: "mongodb_up{} 1" in page(adapter), 60)
        adapter.until(lambda: "MongoFailing" not in page(adapter))
        adapter.stop()
