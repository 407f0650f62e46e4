#!/usr/bin/env python3
"""An exec driver whose machines are files. Swap the three functions for calls to your backend."""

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
    machine.touch()


def delete():
    (folder / request["name"]).unlink(missing_ok=True)


{"list": list_machines, "create": create, "delete": delete}[sys.argv[1]]()
