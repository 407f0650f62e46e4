#!/usr/bin/env python3
"""An exec driver whose machines are files. Swap the four functions for calls to your backend."""

import json
import sys
from pathlib import Path

request = json.load(sys.stdin)
# Cluster and pool scope everything: the autoscaler deletes a listed machine that has no Node.
folder = Path(request["params"]["folder"], request["cluster"], request["pool"])
folder.mkdir(parents=True, exist_ok=True)


def list_machines():
    machines = [
        {"name": path.name, "providerID": f"example://{path.name}", "state": "running"}
        for path in folder.iterdir()
    ]
    print(json.dumps({"machines": machines}))


def create():
    machine = folder / request["name"]
    # A repeated create must succeed, even when there is no room for another machine.
    if not machine.exists() and len(list(folder.iterdir())) >= request["params"]["room"]:
        print(json.dumps({"error": {"kind": "capacity", "message": "the folder is full"}}))
        sys.exit(1)
    # With `join`, a real machine boots with this user data. One that exists keeps what it has.
    if not machine.exists():
        machine.touch(mode=0o600)
        machine.write_text(request.get("userData", ""))


def delete():
    (folder / request["name"]).unlink(missing_ok=True)


def describe():
    node = {"cpu": 2, "memory": "4Gi", "ephemeralStorage": "20Gi"}
    print(json.dumps({"node": node, "pricePerHour": 0.01}))


{"list": list_machines, "create": create, "delete": delete, "describe": describe}[sys.argv[1]]()
