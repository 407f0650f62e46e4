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


@pytest.mark.parametrize(("answer", "steps", "status"), [("y", 9, 0), ("n", 1, 1)])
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
