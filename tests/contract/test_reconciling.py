"""A running service drives a backend, here through the exec driver."""

import shutil
import signal
from pathlib import Path

import psutil
import pytest
import yaml

from tests.support.mongo import Member
from tests.support.scripted import ScriptedBackend
from tests.support.waiting import until

EXAMPLE = Path(__file__).parents[2] / "deploy" / "examples" / "exec"


@pytest.fixture
def backend(tmp_path):
    return ScriptedBackend(tmp_path / "backend")


def errors(adapter, pool):
    return [i.status.errorInfo for i in adapter.instances(pool) if i.status.errorInfo.errorCode]


def shows(adapter, text, pool="general"):
    adapter.until(lambda: text in adapter.groups()[pool].debug, 30, f"{pool} to show {text!r}")


def test_the_exec_example_grows_runs_out_of_room_and_shrinks(make_adapter, tmp_path):
    shutil.copy(EXAMPLE / "machines.py", tmp_path)
    [pool] = yaml.safe_load((EXAMPLE / "adapter.yaml").read_text())["pools"]
    adapter = make_adapter({"files": pool})
    adapter.increase("files", 2)
    ids = adapter.wait_running("files", 3)
    adapter.increase("files", 1)
    [error] = until(lambda: errors(adapter, "files"))
    assert (error.errorMessage, error.instanceErrorClass) == ("the folder is full", 1)
    adapter.decrease("files", -1)
    adapter.delete("files", ids[1])
    assert adapter.wait_running("files", 2) == [ids[0], ids[2]]
    assert len(list((tmp_path / "machines" / "test" / "files").iterdir())) == 2


def test_a_write_wakes_the_reconciler_and_the_program_gets_its_request(make_adapter, backend):
    backend.driver["env"] = {"GIVEN": "yes"}
    backend.driver["params"]["zones"] = ["a", 2, "1.10"]
    adapter = make_adapter(
        {"general": {"driver": backend.driver}}, reconcile={"interval": "1h"}, env={"OURS": "no"}
    )
    adapter.increase("general", 1)
    [provider_id] = adapter.wait_running("general", 1)
    adapter.delete("general", provider_id)
    adapter.wait_running("general", 0)
    [create], [delete] = backend.calls("create"), backend.calls("delete")
    assert (create["version"], create["cluster"], create["pool"]) == (1, "test", "general")
    assert (create["params"]["zones"], create["node"]["memory"]) == (["a", 2, "1.10"], "4Gi")
    assert (delete["name"], delete["providerID"]) == (create["name"], provider_id)
    assert {"GIVEN", "PATH"} <= create["env"].keys()
    assert not {"OURS", "AWS_ACCESS_KEY_ID"} & create["env"].keys()


def test_a_crashing_program_is_retried_and_its_last_words_are_the_cause(make_adapter, backend):
    backend.script("create", status=3, stderr="x" * 100_000 + "\nssh: no route to host\n")
    adapter = make_adapter({"general": {"driver": backend.driver}})
    adapter.increase("general", 1)
    shows(adapter, "no route to host")
    assert not errors(adapter, "general")
    backend.script("create")
    adapter.wait_running("general", 1)
    assert len(set(backend.names("create"))) == 1


def test_a_hung_program_is_ended_and_holds_up_neither_listings_nor_pools(make_adapter, backend):
    backend.script("create", hold=True)
    hung = {"driver": backend.driver | {"timeout": "3s"}}
    adapter = make_adapter({"general": hung, "other": {}})
    adapter.increase("general", 1)
    [call] = until(lambda: backend.calls("create"))
    backend.add("walk-in")
    adapter.increase("other", 1)
    adapter.wait_running("other", 1)
    until(lambda: adapter.target("general") == 2)
    shows(adapter, "create did not finish within 3s")
    assert not psutil.pid_exists(call["pid"])


def test_a_program_that_cannot_be_run_is_the_cause(make_adapter):
    missing = {"driver": {"type": "exec", "command": ["./missing.sh"]}}
    adapter = make_adapter({"general": missing}, offered=[])
    until(lambda: "missing.sh (No such file or directory); check its path" in adapter.log())


def test_a_lost_machine_is_replaced(make_adapter, backend):
    backend.add("old")
    adapter = make_adapter({"general": {"driver": backend.driver}})
    backend.remove("old")
    [new] = until(backend.machines)
    until(lambda: adapter.ids("general") == [f"scripted://{new}"])
    assert backend.names("delete") == []


def test_two_pools_that_list_one_machine_do_not_both_take_it(make_adapter, backend):
    backend.add("shared")
    adapter = make_adapter({"a": {"driver": backend.driver}, "b": {"driver": backend.driver}})
    assert adapter.target("a") + adapter.target("b") == 1
    shows(adapter, "ProviderIDConflict", "a" if adapter.target("b") else "b")


def test_once_converged_it_writes_and_logs_nothing_even_for_reads(make_adapter, backend):
    adapter = make_adapter({"general": {"min": 2, "driver": backend.driver}})
    adapter.wait_running("general", 2)
    until(lambda: adapter.status("general")["converged"])

    def written():
        stored = [list(adapter.db[c].find()) for c in ("pools", "machines", "gone", "history")]
        return stored, backend.names("create"), backend.names("delete"), adapter.log()

    before, listings = written(), len(backend.calls("list"))
    adapter.refresh()
    adapter.groups()
    until(lambda: len(backend.calls("list")) > listings + 4)
    assert written() == before


def test_sigterm_ends_calls_in_flight_frees_the_lease_and_exits_0(make_adapter, backend):
    backend.script("create", hold=True)
    adapter = make_adapter(
        {"general": {"driver": backend.driver}}, reconcile={"leaseDuration": "1h"}
    )
    adapter.increase("general", 1)
    [call] = until(lambda: backend.calls("create"))
    adapter.popen.send_signal(signal.SIGTERM)
    assert adapter.popen.wait(30) == 0
    assert not psutil.pid_exists(call["pid"])
    assert adapter.status()["leader"] is None
    assert len(adapter.events()) == len(adapter.log().splitlines())
    backend.script("create")
    adapter.start().wait_running("general", 1)


def test_a_standalone_mongod_is_refused_with_a_hint(make_adapter, tmp_path):
    mongod = Member(tmp_path, "standalone")
    mongod.command = [a for a in mongod.command if not str(a).startswith(("--repl", "--oplog"))]
    try:
        mongod.spawn().wait_listening()
        result = make_adapter(start=False, mongo={"uri": f"mongodb://{mongod.address}"}).cli(
            "serve"
        )
    finally:
        mongod.kill()
    assert result.returncode == 1
    assert "--replSet" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_port_in_use_is_refused_with_a_hint(make_adapter, adapter):
    result = make_adapter(start=False, grpc={"address": adapter.address}).cli("serve")
    assert result.returncode == 1
    assert "change grpc.address" in result.stderr
