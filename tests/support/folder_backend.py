"""A backend for the exec driver, in which a machine is an empty file. It is its own command."""

import json
import sys
from pathlib import Path


class FolderBackend:
    def __init__(self, folder, machines=(), room=100):
        """With `room` machines in it, `create` still succeeds but no machine ever comes."""
        self.folder = folder
        folder.mkdir(parents=True)
        for name in machines:
            (folder / name).touch()
        self.driver = {
            "type": "exec",
            "command": [sys.executable, "-IS", __file__],
            "params": {"folder": str(folder), "room": room},
            "concurrency": 1,
        }

    def machines(self):
        return sorted(path.name for path in self.folder.iterdir())


def main(verb, request):
    folder = Path(request["params"]["folder"])
    names = [path.name for path in folder.iterdir()]
    if verb == "list":
        machines = [{"name": n, "providerID": f"folder:///{n}", "state": "running"} for n in names]
        json.dump({"machines": machines}, sys.stdout)
    elif verb == "create" and len(names) < request["params"]["room"]:
        (folder / request["name"]).touch()
    elif verb == "delete":
        (folder / request["name"]).unlink(missing_ok=True)


if __name__ == "__main__":
    main(sys.argv[1], json.load(sys.stdin))
