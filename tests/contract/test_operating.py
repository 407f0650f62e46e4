"""The commands that change a pool, beside a running service."""

import json
from functools import partial

import grpc

from tests.support.adapter import status_of
from tests.support.scripted import ScriptedBackend
from tests.support.stored import audited


def change(adapter, *arguments):
    result = adapter.cli(*arguments, "-o", "json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def refusal(adapter, *arguments):
    result = adapter.cli(*arguments)
    assert result.returncode == 1
    return result.stderr


def test_scale_remove_pause_and_resume_reach_the_backend_and_history(make_adapter, tmp_path):
    backend = ScriptedBackend(tmp_path / "backend", ["old"])
    adapter = make_adapter({"general": {"driver": backend.driver}})
    assert change(adapter, "scale", "general", 2)["desiredCount"] == 2
    assert audited(adapter.db, "general")[0]["desiredCount"] == 2
    adapter.wait_running("general", 2)
    assert "add --force" in refusal(adapter, "remove", "general", "old")

    assert "paused by an operator" in adapter.cli("pause", "general").stdout
    assert status_of(partial(adapter.increase, "general", 1)) == grpc.StatusCode.FAILED_PRECONDITION
    assert adapter.groups()["general"].maxSize == 2
    change(adapter, "resume", "general")

    change(adapter, "remove", "general", "old", "--force")
    adapter.wait_running("general", 1)
    assert backend.names("delete") == ["old"]
    entries = change(adapter, "history")["entries"]
    ours = [entry["action"] for entry in entries if entry["actor"].startswith("cli:")]
    assert ours == ["scale", "refuse", "pause", "resume", "remove"]


def test_forget_drops_only_the_records_of_a_pool_that_left_the_config(make_adapter, tmp_path):
    backend = ScriptedBackend(tmp_path / "backend", ["left"])
    adapter = make_adapter({"general": {"min": 1}, "old": {"driver": backend.driver}})
    assert "still in the config" in refusal(adapter, "forget", "old")
    adapter.configure({"general": {"min": 1}})
    adapter.until(lambda: "old" not in adapter.groups())
    assert adapter.cli("pause", "old").returncode == 2
    assert "scripted://left" in change(adapter, "forget", "old")["change"]["detail"]
    assert [pool["name"] for pool in adapter.status()["pools"]] == ["general"]
    assert adapter.db.machines.distinct("pool") == ["general"]
    assert backend.machines() == ["left"]
