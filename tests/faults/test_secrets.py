"""Drivers that print secrets, and names that look like operators, markup or escape codes."""

import json
import os
import pty
import re
import subprocess
from contextlib import suppress
from urllib.parse import quote

import grpc
import pytest

from tests.support import leaky_group
from tests.support.adapter import COMMAND
from tests.support.scripted import ScriptedBackend
from tests.support.shared import replica_conditions, shared_adapter

# Any five characters of a secret hold "QZ", so a search for it finds a fragment too.
MARK = "QZ"
TOKEN = "QZaQZbQZ/QZcQZdQZeQZfQZgQZhQZiQZjQZkQZlQZmQZnQZoQZ"
KEY = 'QZ1QZ"QZ2QZ\nQZ3QZ\\QZ4QZ'
PASSWORD = "QZ5QZ@QZ6QZ"
ALL = f"{TOKEN} {KEY} {PASSWORD} {json.dumps(KEY)} {quote(TOKEN + PASSWORD, safe='')}"

ODD_NAMES = ["$name", '{"$ne": null}', "[bold]x[/nope]", "a\x1b]0;title\x07\x1b[2J\x9b2J\nb"]
ODD_MESSAGE = "$where [link=x]y[/] :smile: \x1b[2J\r\u202e"


def listing(*machines):
    return json.dumps({"machines": [{"state": "running", **machine} for machine in machines]})


def error(message, kind="auth"):
    return {"status": 1, "stdout": json.dumps({"error": {"kind": kind, "message": message}})}


# By pool: the verb, and what it does. Each says "said" where its words must still come through.
LEAKS = {
    "stderr": ("create", {"status": 1, "stderr": f"said {ALL}"}),
    "error": ("create", error(f"said {ALL}")),
    "delete": ("delete", error(f"said {ALL}")),
    "list": ("list", error(f"said {ALL}")),
    "cut-error": ("list", error("said".ljust(980, ".") + TOKEN)),
    "cut-stderr": ("list", {"status": 1, "stderr": TOKEN + "said".rjust(580, ".")}),
    "cut-pipe": ("list", {"status": 1, "stderr": TOKEN + "said".ljust(2**16 - 20)}),
    "cut-name": ("list", {"stdout": listing({"name": f"said {TOKEN * 5}"})}),
    "twice": ("list", {"stdout": listing(*[{"name": f"said {TOKEN}"}] * 2)}),
    "odd-message": ("list", error(f"said {ODD_MESSAGE}")),
}


@pytest.fixture(scope="module")
def service(tmp_path_factory, mongo):
    folder, database = tmp_path_factory.mktemp("secrets"), mongo.new_database()
    database.command("createUser", "adapter", pwd=PASSWORD, roles=[])
    uri = (
        mongo.uri.replace("://", f"://adapter:{quote(PASSWORD)}@") + f"&authSource={database.name}"
    )
    (folder / "key").write_text(KEY)
    env = {"TOKEN": "${TOKEN}", "KEY": "${file:key}"}
    backends = {name: ScriptedBackend(folder / name, env=env) for name in [*LEAKS, "failed", "odd"]}
    backends["delete"].add("doomed")
    odd = [{"name": name, "providerID": f"${name}"} for name in ODD_NAMES]
    backends["odd"].script("list", stdout=listing(*odd))
    backends["failed"].script("create", state="creating")
    pools = {name: {"driver": backend.driver} for name, backend in backends.items()}
    pools["group"] = {"driver": {"type": "leaky", "text": "said ${TOKEN} ${file:key}"}}

    with shared_adapter(
        folder,
        mongo,
        pools,
        mongo={"uri": uri, "database": database.name},
        reconcile={"interval": "1s", "leaseDuration": "15s"},
        env={"TOKEN": TOKEN} | leaky_group.install(folder),
    ) as adapter:
        adapter.start()
        for name, (verb, rule) in LEAKS.items():
            backends[name].script(verb, **rule)
        for name in ("stderr", "error", "failed", "group"):
            adapter.increase(name, 1)
        adapter.delete("delete", "scripted://doomed")
        [made] = adapter.until(backends["failed"].machines)
        backends["failed"].add(made, state="failed", error=f"said {ALL}")
        adapter.configure(grpc={"address": "${TOKEN}"})

        def all_have_spoken():
            groups = adapter.groups()
            spoke = all("said" in groups[name].debug for name in [*LEAKS, "failed"])
            return spoke and "launch said" in groups["group"].debug and replica_conditions(adapter)

        adapter.until(all_have_spoken, 60)
        adapter.configure(grpc={"address": adapter.address})
        yield adapter


def assert_masked(text):
    assert "said" in text
    assert re.findall(f".{{0,60}}{MARK}.{{0,20}}", text) == []


def test_no_secret_is_in_the_log(service):
    assert "warning said ***" in service.log()
    assert "library 'said ***" in service.log()
    assert_masked(service.log())


def test_no_secret_is_in_any_stored_document(service):
    names = service.db.list_collection_names()
    assert_masked(repr([list(service.db[name].find()) for name in names]))


def test_no_secret_is_in_a_reply_or_a_refusal(service):
    with pytest.raises(grpc.RpcError) as refused:
        service.delete("error", TOKEN)
    groups = service.groups()
    replies = [*groups.values(), *map(service.instances, groups)]
    assert_masked(f"{replies} {refused.value.details()}")
    assert MARK not in repr(list(service.db.history.find()))


@pytest.mark.parametrize("command", ["status -o json", "history -o json", "check"])
def test_no_secret_is_in_a_commands_output(service, command):
    result = service.cli(*command.split())
    assert_masked(result.stdout + result.stderr)


def test_the_password_of_a_refused_login_is_not_in_the_error(service, make_adapter):
    uri = service.config["mongo"]["uri"].replace("@127", "QZ@127")
    result = make_adapter(start=False, mongo={"uri": uri}).cli("status")
    assert "Authentication failed" in result.stderr
    assert MARK not in result.stdout + result.stderr


@pytest.mark.parametrize(
    ("asked", "found"),
    [("$$name", ["$name"]), (ODD_NAMES[1], [ODD_NAMES[1]]), (os.fsdecode(b".*\xff"), [])],
    ids=["a dollar", "an operator", "a pattern that is not UTF-8"],
)
def test_history_takes_a_machines_name_as_text(service, asked, found):
    result = service.cli("history", "--machine", asked, "-o", "json")
    assert result.returncode == 0, result.stderr
    entries = json.loads(result.stdout)["entries"]
    assert {entry["pool"] for entry in entries} == ({"odd"} if found else set())
    assert set(found) <= {machine["name"] for entry in entries for machine in entry["machines"]}


def on_a_terminal(adapter, *arguments):
    """What the command writes there, without its own colours."""
    screen, terminal = pty.openpty()
    env = os.environ | adapter.env | {"COLUMNS": "2000", "TERM": "xterm"}
    command = [COMMAND, *arguments, "--config", adapter.config_path]
    with subprocess.Popen(command, stdout=terminal, stderr=terminal, env=env) as process:
        os.close(terminal)
        output = b""
        with suppress(OSError), os.fdopen(screen, "rb", buffering=0) as stream:
            while chunk := stream.read(2**16):
                output += chunk
    assert process.returncode == 0, output
    return re.sub(r"\x1b\[[\d;]*m", "", output.decode())


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("status odd", ["$$name", "[bold]x[/nope]", r"a\x1b]0;title\x07\x1b[2J\x9b2J\nb"]),
        ("history", [r"$where [link=x]y[/] :smile: \x1b[2J\r\u202e"]),
    ],
)
def test_markup_and_escape_codes_are_spelled_out_on_a_terminal(service, command, shown):
    output = on_a_terminal(service, *command.split())
    assert [text for text in shown if text not in output] == []
    assert output.replace("\r\n", "").isprintable()
    assert MARK not in output


def test_a_machine_with_an_odd_name_is_found_and_deleted_alone(service):
    assert [service.group_for(name=name) for name in ODD_NAMES] == ["odd"] * 4
    service.delete("odd", f"${ODD_NAMES[1]}")
    deleting = service.db.machines.distinct("name", {"pool": "odd", "phase": "deleting"})
    assert deleting == [ODD_NAMES[1]]
