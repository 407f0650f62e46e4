"""A TCP proxy on loopback, in the role of a ClusterIP Service or of a network that fails."""

import itertools
import select
import socket
import threading
from contextlib import suppress


class Proxy:
    """Each new connection goes to the next of `targets` in turn, and stays with it."""

    def __init__(self, *targets):
        self._targets = itertools.cycle(targets)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.dialed = []  # the target of each connection so far
        self.silent = set()  # targets whose packets are lost, with no reset
        self._closed = threading.Event()

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closed.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, target = self._listener.accept()[0], next(self._targets)
                self.dialed.append(target)
                threading.Thread(target=self._relay, args=(client, target), daemon=True).start()

    def _relay(self, client, target):
        host, port = target.split(":")
        with suppress(OSError), client, socket.create_connection((host, port)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while not self._closed.is_set():
                ready = select.select([client, server], [], [], 0.2)[0]
                if target in self.silent:
                    self._closed.wait(0.1)
                    continue
                for source in ready:
                    if not (data := source.recv(2**16)):
                        return
                    (server if source is client else client).sendall(data)


def through(proxy):
    """The config's `mongo` for a replica whose way to one mongod is `proxy`."""
    return {"uri": f"mongodb://{proxy.address}/?directConnection=true"}
