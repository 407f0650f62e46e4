"""A TCP relay on loopback that holds back what clients send, in place of a network.

Run as: slow_link.py PORT TARGET_PORT SECONDS
"""

import select
import socket
import sys
import threading
import time
from collections import deque
from contextlib import suppress


def relay(client, target_port, delay):
    """The delays overlap, as on a wire, so two writes in a row do not wait twice."""
    if not client.recv(1, socket.MSG_PEEK):  # it only wanted to know whether the relay listens
        client.close()
        return
    with suppress(OSError), client, socket.create_connection(("127.0.0.1", target_port)) as server:
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        held = deque()
        while True:
            wait = max(0, held[0][0] - time.perf_counter()) if held else None
            for source in select.select([client, server], [], [], wait)[0]:
                if not (data := source.recv(2**16)):
                    return
                if source is client:
                    held.append((time.perf_counter() + delay, data))
                else:
                    client.sendall(data)
            while held and held[0][0] <= time.perf_counter():
                server.sendall(held.popleft()[1])


def main(port, target_port, delay):
    with socket.create_server(("127.0.0.1", int(port))) as listener:
        while True:
            arguments = listener.accept()[0], int(target_port), float(delay)
            threading.Thread(target=relay, args=arguments, daemon=True).start()


if __name__ == "__main__":
    main(*sys.argv[1:])
