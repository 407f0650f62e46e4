"""`test-driver`, which needs no MongoDB."""

import json
import os
import pty
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.adapter import COMMAND, Adapter
from tests.support.scripted import ScriptedBackend
from tests.support.waiting import until

EXAMPLE = Path(__file__).parents[2] / "deploy" / "examples" / "exec"


@pytest.fixture
def backend(tmp_path):
    return ScriptedBackend(tmp_path / "backend")


def run_smoke_test(folder, driver, *flags):
    result = Adapter(folder, {"p": {"driver": driver}}).cli(
        "test-driver", "p", *flags, "-o", "json"
    )
    report = json.loads(result.stdout)
    assert result.returncode == (0 if report["ok"] else 1)
    return {step["name"]: step["ok"] or step["detail"] for step in report["steps"]}


@pytest.mark.parametrize(("answer", "steps", "status"), [("y", 11, 0), ("n", 3, 1)])
def test_after_a_yes_one_machine_lives_and_dies_beside_the_pool(tmp_path, answer, steps, status):
    for name in ("adapter.yaml", "machines.py"):
        shutil.copy(EXAMPLE / name, tmp_path)
    existing = tmp_path / "machines" / "example" / "files" / "old"
    existing.parent.mkdir(parents=True)
    existing.touch()
    keyboard, terminal = pty.openpty()
    os.write(keyboard, f"{answer}\n".encode())
    command = [COMMAND, "test-driver", "files", "--create"]
    result = subprocess.run(command, cwd=tmp_path, stdin=terminal, capture_output=True, check=False)
    os.close(keyboard)
    os.close(terminal)
    assert (result.returncode, result.stdout.count(b"ok  ")) == (status, steps), result
    assert [path for path in (tmp_path / "machines").rglob("*") if path.is_file()] == [existing]


def test_nothing_is_created_where_the_program_lists_other_pools_machines(tmp_path, backend):
    backend.add("old")
    steps = run_smoke_test(tmp_path, backend.driver, "--create", "--yes")
    assert "list only the machines of the cluster and pool" in steps["list scratch pool"]
    assert {call["verb"] for call in backend.calls()} == {"list"}


def test_a_failed_step_is_reported_and_the_machine_still_deleted(tmp_path, backend):
    steps = run_smoke_test(tmp_path, backend.driver, "--create", "--yes")
    assert "the real pool lists it too" in steps["list other pool"]
    assert (steps["delete"], backend.machines()) == (True, [])


def test_a_listing_is_checked(tmp_path, backend):
    backend.add("bare", providerID=None)
    assert "without a providerID: bare" in run_smoke_test(tmp_path, backend.driver)["list"]


def test_ctrl_c_deletes_the_machine(tmp_path, backend):
    backend.script("create", state="creating")
    config = Adapter(tmp_path, {"p": {"driver": backend.driver}}).config_path
    with subprocess.Popen([COMMAND, "test-driver", "p", "--create", "-y", "-c", config]) as command:
        until(backend.machines)
        command.send_signal(signal.SIGINT)
    assert command.returncode != 0
    assert backend.machines() == []


@pytest.mark.parametrize(("driver", "hint"), [({}, "add --yes"), ({"mode": "group"}, "leave out")])
def test_create_is_refused_unasked_and_for_a_group(tmp_path, driver, hint):
    result = Adapter(tmp_path, {"p": {"driver": driver}}).cli("test-driver", "p", "--create")
    assert result.returncode == 2
    assert hint in result.stderr


def test_an_unknown_state_is_named(tmp_path, backend):
    backend.add("old", state="active")
    result = Adapter(tmp_path, {"p": {"driver": backend.driver}}).cli("test-driver", "p")
    assert "1 unknown ('active')" in result.stdout


def test_the_wait_ends_at_the_pools_create_timeout_with_the_state(tmp_path, backend):
    backend.script("create", state="active")
    adapter = Adapter(tmp_path, {"p": {"driver": backend.driver, "timeouts": {"create": "1s"}}})
    result = adapter.cli("test-driver", "p", "--create", "--yes")
    assert "unknown ('active'); still waiting" in result.stdout
    assert "is unknown ('active'), not running" in result.stdout
    assert (result.returncode, backend.machines()) == (1, [])


def described(folder, node, **answer):
    """The report on a pool with this `node`, whose program describes it as told."""
    backend = ScriptedBackend(folder / "backend", describe=True)
    backend.script("describe", **answer)
    adapter = Adapter(folder, {"p": {"driver": backend.driver, "node": node}})
    result = adapter.cli("test-driver", "p", "-o", "json")
    report = json.loads(result.stdout)
    assert result.returncode == (0 if report["ok"] else 1)
    return report["ok"], report["steps"][-1]["detail"], report["warnings"]


ONE_GPU = {"cpu": 4, "memory": "16Gi", "arch": "arm64", "gpu": {"count": 1, "type": "a10g"}}
DENIED = {"stdout": json.dumps({"error": {"kind": "auth", "message": "denied"}}), "status": 1}


def test_a_node_that_claims_more_than_the_backend_has_fails(tmp_path):
    node = {"cpu": 64, "memory": "4Gi", "arch": "amd64", "gpu": {"count": 8, "type": "a10g"}}
    ok, detail, [warning] = described(tmp_path, node, description={"node": ONE_GPU})
    assert not ok
    for words in ("cpu is 64 in the config and 4 at", "gpu is 8 in", "arch is amd64 in"):
        assert words in detail
    assert warning == "memory is 4Gi in the config and 16Gi at the backend"


@pytest.mark.parametrize(
    ("node", "answer", "ok", "words"),
    [
        (None, {"description": {"node": ONE_GPU}}, True, "claims no more"),
        (None, {"description": {"node": {"cpu": 4}}}, False, "nor the config gives memory"),
        (ONE_GPU, {"description": {"node": {"cpu": 0}}}, False, "node.cpu: no pod fits"),
        (ONE_GPU, DENIED, True, "used unchecked: auth: denied"),
        (None, DENIED, False, "auth: denied"),
    ],
    ids=["no node", "no memory", "zero", "denied with a size", "denied without"],
)
def test_a_description_is_checked(tmp_path, node, answer, ok, words):
    passed, detail, warnings = described(tmp_path, node, **answer)
    assert passed is ok
    assert words in " ".join([detail, *warnings])


def test_a_pool_with_join_gets_user_data_whose_token_no_cluster_knows(tmp_path, backend):
    backend.script("list", stdout='{"machines": []}')
    join = {"method": "kubeadm", "server": "${SERVER}"}
    pool = {"driver": backend.driver, "join": join, "timeouts": {"create": "1ms"}}
    command = ("test-driver", "p", "--create", "--yes")
    unset = Adapter(tmp_path, {"p": pool}).cli(*command)
    assert (unset.returncode, backend.calls()) == (2, [])
    assert "SERVER is not set" in unset.stderr

    join["server"] = "https://cluster.example"
    result = Adapter(tmp_path, {"p": pool}).cli(*command)
    first, repeated = backend.calls("create")
    assert first["join"]["token"] in first["userData"]
    assert first["join"]["token"] != repeated["join"]["token"]
    assert "with a made-up token, so it will not join" in result.stdout
