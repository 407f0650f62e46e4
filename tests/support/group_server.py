"""A group backend in the test's process, and the plug-in driver through which adapters reach it."""

import asyncio
import json
import socket
import socketserver
import threading

from autoscaler_adapter.drivers import GroupDriver, GroupListing, Listed, Settings, State
from tests.support.plugin import install_driver


class Group(socketserver.ThreadingTCPServer):
    """Launches up to its size, and ends its oldest members when the size is lowered below them.

    A member is listed once as creating, and once as deleting.
    """

    daemon_threads = True

    def __init__(self, members):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.driver = {"type": "served", "port": self.server_address[1]}
        self.launched, self.ended = [], []
        self.lock = threading.Lock()
        self._states = dict.fromkeys(members, State.RUNNING)
        self._size = len(members)
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()

    def machines(self):
        with self.lock:
            return sorted(self._alive())

    def list(self):
        listed = self._states
        self._states = dict.fromkeys(self._alive(), State.RUNNING)
        return {"size": self._size, "states": listed}

    def remove(self, names):
        for name in set(names) & set(self._alive()):
            self._end(name)
            self._size -= 1

    def resize(self, size):
        self._size = size
        while len(self._alive()) > size:
            self._end(self._alive()[0])
        while len(self._alive()) < size:
            self.launched.append(f"member-{self.driver['port']}-{len(self.launched)}")
            self._states[self.launched[-1]] = State.CREATING

    def _alive(self):
        return [name for name, state in self._states.items() if state is not State.DELETING]

    def _end(self, name):
        self._states[name] = State.DELETING
        self.ended.append(name)


class _Handler(socketserver.StreamRequestHandler):
    def handle(self):
        if line := self.rfile.readline():  # a killed adapter may have sent nothing
            verb, *arguments = json.loads(line)
            with self.server.lock:
                reply = json.dumps(getattr(self.server, verb)(*arguments))
            self.wfile.write(reply.encode())


class ServedSettings(Settings):
    port: int


class ServedGroup(GroupDriver[ServedSettings]):
    settings_model = ServedSettings

    async def list_group(self):
        reply = await self._ask("list")
        members = [
            Listed(name, State(state), f"scripted://{name}")
            for name, state in reply["states"].items()
        ]
        return GroupListing(members=members, size=reply["size"])

    async def remove(self, members):
        await self._ask("remove", [member.name for member in members])

    async def resize(self, size):
        await self._ask("resize", size)

    async def _ask(self, *request):
        # Sent before the first await. No lease can stop a write that is frozen on its way out.
        connection = socket.create_connection(("127.0.0.1", self.settings.port))
        connection.sendall(json.dumps(request).encode() + b"\n")
        reader, writer = await asyncio.open_connection(sock=connection)
        try:
            return json.loads(await reader.read())
        finally:
            writer.close()


def install(folder):
    """Return the environment under which `driver.type` may be `served`."""
    return install_driver(folder, "served", ServedGroup)
