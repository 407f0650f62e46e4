"""A backend for the exec driver that misbehaves on request, and journals every call.

This file is also the driver's command.
"""

import json
import os
import sys
import time
from pathlib import Path


class ScriptedBackend:
    def __init__(self, folder, machines=(), **driver_keys):
        self.folder = folder
        (folder / "machines").mkdir(parents=True)
        (folder / "journal").touch()
        for name in machines:
            self.add(name)
        self.driver = {
            "type": "exec",
            "command": [sys.executable, "-IS", __file__],
            "params": {"folder": str(folder)},
            **driver_keys,
        }

    def add(self, name, **fields):
        add(self.folder, name, **fields)

    def remove(self, name):
        (self.folder / "machines" / name).unlink()

    def machines(self):
        return sorted(path.name for path in (self.folder / "machines").iterdir())

    def script(self, verb, **rule):
        """Change what a verb does; no rule restores it.

        hold: wait until the rule changes. act: do the work (default: if status is 0).
        stdout, stderr, status: how to end. state: what `create` makes.
        """
        replace(self.folder / f"{verb}.json", rule)

    def fail(self, verb, kind, message="it broke", **more):
        error = json.dumps({"error": {"kind": kind, "message": message, **more}})
        self.script(verb, stdout=error, status=1)

    def calls(self, verb=None):
        """The requests so far, each with its `verb`, `pid` and `ppid`."""
        lines = (self.folder / "journal").read_text().split("\n")[:-1]
        return [call for call in map(json.loads, lines) if verb in (None, call["verb"])]

    def names(self, verb):
        return [call["name"] for call in self.calls(verb)]


def replace(path, value, staging=None):
    draft = (staging or path.parent) / f".{os.getpid()}.draft"
    draft.write_text(json.dumps(value))
    draft.replace(path)


def add(folder, name, **fields):
    machine = {"name": name, "providerID": f"scripted://{name}", "state": "running", **fields}
    replace(folder / "machines" / name, machine, staging=folder)


def read(path):
    try:
        return json.loads(path.read_text())
    except FileNotFoundError:
        return {}


def main(verb, request):
    folder = Path(request["params"]["folder"])
    with (folder / "journal").open("a") as journal:
        call = {"verb": verb, "pid": os.getpid(), "ppid": os.getppid(), "env": dict(os.environ)}
        journal.write(json.dumps(request | call) + "\n")
    give_up_at = time.monotonic() + 120
    while (rule := read(folder / f"{verb}.json")).get("hold") and time.monotonic() < give_up_at:
        time.sleep(0.02)
    output = ""
    if rule.get("act", not rule.get("status")):
        if verb == "list":
            machines = filter(None, map(read, (folder / "machines").iterdir()))
            output = json.dumps({"machines": list(machines)})
        elif verb == "delete":
            (folder / "machines" / request["name"]).unlink(missing_ok=True)
        elif not (folder / "machines" / request["name"]).exists():
            add(folder, request["name"], state=rule.get("state", "running"))
    sys.stdout.write(rule.get("stdout", output))
    sys.stderr.write(rule.get("stderr", ""))
    return rule.get("status", 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], json.load(sys.stdin)))
