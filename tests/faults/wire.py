"""The network between one replica and a mongod, which can hold up a commit."""

import contextlib
import socket
import threading

import bson

from tests.support.waiting import until

_OP_MSG = (2013).to_bytes(4, "little")
_BODY = 21  # after the header, the flags and the section's kind


class Wire:
    def __init__(self, member):
        self._target = ("127.0.0.1", member.port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.uri = f"mongodb://{self.address}/?directConnection=true"
        self.commands = []
        self._trap = None
        self._trapped, self._released, self._answered = (threading.Event() for _ in range(3))

    def __enter__(self):
        _background(self._accept)
        return self

    def __exit__(self, *_):
        self._released.set()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    @contextlib.contextmanager
    def holding_commit(self, *collections):
        """Hold up the next commit that writes to these. It goes on when the block ends."""
        self._trap = set(collections)
        for event in (self._trapped, self._released, self._answered):
            event.clear()
        yield
        self._released.set()
        until(self._answered.is_set, what="mongod to answer the held commit")

    def wait_held(self):
        until(self._trapped.is_set, what="a commit to hold up")

    def _accept(self):
        while True:
            client, _ = self._listener.accept()
            _background(self._relay, client)

    def _relay(self, client):
        with client, socket.create_connection(self._target) as server:
            while message := _receive(client):
                held = self._springs_trap(message)
                if held:
                    self._trapped.set()
                    self._released.wait()
                server.sendall(message)
                while answer := _receive(server):
                    if held:
                        self._answered.set()
                    client.sendall(answer)
                    if not (answer[12:16] == _OP_MSG and answer[16] & 2):  # more to come
                        break

    def _springs_trap(self, message):
        if message[12:16] != _OP_MSG:
            return False
        size = int.from_bytes(message[_BODY : _BODY + 4], "little")
        command = bson.decode(message[_BODY : _BODY + size])
        self.commands.append(command)
        if self._trap and "commitTransaction" in command and self._trap <= self.written(command):
            self._trap = None
            return True
        return False

    def written(self, commit):
        """The collections that a commit's transaction wrote to."""
        return {
            command.get("update") or command.get("insert") or command.get("delete")
            for command in self.commands
            if all(command.get(key) == commit[key] for key in ("lsid", "txnNumber"))
        } - {None}


def _receive(connection):
    header = connection.recv(4, socket.MSG_WAITALL)
    if len(header) < 4:
        return b""
    return header + connection.recv(int.from_bytes(header, "little") - 4, socket.MSG_WAITALL)


def _background(work, *arguments):
    def until_closed():
        with contextlib.suppress(OSError):
            work(*arguments)

    threading.Thread(target=until_closed, daemon=True).start()
