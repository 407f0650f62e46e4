"""The servers of one Hetzner Cloud project."""

import itertools
import math
import re

from tests.drivers.fakes.http import Reply

TOKEN, IMAGE = "dummy-hetzner-token", "ubuntu-24.04"
_HOSTNAME = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")
_LABEL_VALUE = re.compile(r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?")
_NEXT_STATUS = {"initializing": "starting", "starting": "running"}


def refusal(status, code, **details):
    error = {"code": code, "message": code.replace("_", " "), "details": details or None}
    return Reply(status, {"error": error})


class Project:
    def __init__(self):
        self.servers = {}
        self.requests = []
        self.page_size = 50
        self.refuse_all = self.refuse_creates = None  # a Reply
        self.lose_next_reply = False
        self.after_page = lambda: None
        self._ids = itertools.count(1000)

    def add(self, name, labels, status="running"):
        server = {"id": next(self._ids), "name": name, "labels": labels, "status": status}
        self.servers[server["id"]] = server
        return server

    def advance(self):
        for server in list(self.servers.values()):
            server["status"] = _NEXT_STATUS.get(server["status"], server["status"])
            if server["status"] == "deleting":
                del self.servers[server["id"]]

    def __call__(self, request):
        self.requests.append(request)
        if request.headers["Authorization"] != f"Bearer {TOKEN}":
            return refusal(401, "unauthorized")
        if self.refuse_all:
            return self.refuse_all
        match request.method, request.path.split("/")[1:]:
            case "GET", ["v1", "servers"]:
                return self._list(request.query)
            case "POST", ["v1", "servers"]:
                reply = self.refuse_creates or self._create(request.json())
            case "DELETE", ["v1", "servers", number]:
                reply = self._delete(int(number))
            case _:
                return Reply(404, b"<html>not found</html>")
        lost, self.lose_next_reply = self.lose_next_reply, False
        return None if lost else reply

    def _list(self, query):
        found = [dict(server) for server in self.servers.values()]
        if "name" in query:
            found = [server for server in found if server["name"] == query["name"]]
        if "label_selector" in query:
            key, value = query["label_selector"].split("=")
            found = [server for server in found if server["labels"].get(key) == value]
        found.sort(key=lambda server: server["id" if query.get("sort") == "id:asc" else "name"])
        page, size = int(query.get("page", 1)), min(int(query.get("per_page", 25)), self.page_size)
        last = max(1, math.ceil(len(found) / size))
        pagination = {
            "page": page,
            "per_page": size,
            "previous_page": page - 1 or None,
            "next_page": page + 1 if page < last else None,
            "last_page": last,
            "total_entries": len(found),
        }
        self.after_page()
        servers = found[(page - 1) * size : page * size]
        return Reply(200, {"servers": servers, "meta": {"pagination": pagination}})

    def _create(self, order):
        if not (
            {"name", "server_type", "image"} <= order.keys()
            and _HOSTNAME.fullmatch(order["name"])
            and all(map(_LABEL_VALUE.fullmatch, order["labels"].values()))
        ):
            return refusal(422, "invalid_input")
        if order["image"] != IMAGE:
            fields = [{"name": "image", "messages": ["image not found", "try another"]}]
            return refusal(422, "invalid_input", fields=fields)
        if any(server["name"] == order["name"] for server in self.servers.values()):
            return refusal(409, "uniqueness_error", fields=[{"name": "name"}])
        server = self.add(order["name"], order["labels"], "initializing")
        action = {"id": 1, "command": "create_server", "status": "running"}
        body = {"server": server, "action": action, "next_actions": [], "root_password": "dummy"}
        return Reply(201, body)

    def _delete(self, number):
        server = self.servers.get(number)
        if server is None:
            return refusal(404, "not_found")
        if server.get("protection", {}).get("delete"):
            return refusal(423, "protected")
        if server["status"] == "initializing":
            return refusal(423, "locked")
        server["status"] = "deleting"
        return Reply(200, {"action": {"id": 2, "command": "delete_server", "status": "running"}})
