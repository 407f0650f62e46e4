"""A loop's reads over a Unix socket, against the same over mutual TLS and a network."""

import socket
import sys
import threading
from pathlib import Path
from statistics import median

from tests.benchmarks.goals import MANY_POOLS, Row, loop_reads
from tests.benchmarks.scene import Client, scene, timed
from tests.support.process import Process, free_port, listening

ROUND_TRIP = 0.001
PINGS = 500


def slow_link(world, target_port, delay):
    """The port of a relay to `target_port`."""
    port, script = free_port(), Path(__file__).with_name("slow_link.py")
    relay = Process([sys.executable, script, port, target_port, delay], world.folder / "link.log")
    world.stack.callback(relay.spawn().kill)
    relay.until(lambda: listening(port))
    return port


def ping(world, delay):
    """The median round trip of one byte through a relay with that delay."""

    def echo(listener):
        with listener.accept()[0] as connection:
            while data := connection.recv(1):
                connection.sendall(data)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=echo, args=(listener,), daemon=True).start()
        port = slow_link(world, listener.getsockname()[1], delay)
        with socket.create_connection(("127.0.0.1", port), timeout=10) as link:
            return median(timed(lambda: (link.send(b"."), link.recv(1))) for _ in range(PINGS))


def sidecar(mongo):
    with scene(mongo, MANY_POOLS) as world:
        port = int(world.secure().start().adapter.address.rpartition(":")[2])
        beside = world.replica("sidecar")
        beside.address = f"unix:{world.folder}/grpc.sock"
        beside.configure(grpc={"address": beside.address})
        beside.connect()

        # The relay's own work is part of the millisecond, not on top of it.
        overhead = ping(world, ROUND_TRIP / 2) - ROUND_TRIP / 2
        delay = max(0, ROUND_TRIP - overhead)
        remote = Client(f"127.0.0.1:{slow_link(world, port, delay)}", world.credentials)
        times = loop_reads(world, Client(beside.start().address), remote, every=10)
        what = "A loop's reads in the sidecar layout / over mutual TLS, 1 ms round trip"
        yield Row(what, *times, 0.4)
        yield Row("That round trip, as measured / 1 ms", ping(world, delay), ROUND_TRIP, None)
