"""Real processes around a given number of simulated machines, and a client that adds little."""

import sqlite3
import sys
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import grpc
import psutil

from tests.benchmarks.baseline import SERVICE
from tests.support.adapter import Adapter
from tests.support.certificates import authority, mount, tls_section
from tests.support.process import Process, free_port, listening

DEADLINE = 5.0


class Client:
    """Sends bytes and parses nothing, so that its own cost hides little of the server's."""

    def __init__(self, address, credentials=None):
        options = [("grpc.enable_http_proxy", 0)]
        if credentials:
            self.channel = grpc.secure_channel(address, credentials, options)
        else:
            self.channel = grpc.insecure_channel(address, options)

    def __getattr__(self, method):
        call = self.channel.unary_unary(f"/{SERVICE}/{method}")
        setattr(self, method, call)
        return call


class Scene:
    def __init__(self, stack, mongo, sizes, interval, config):
        self.folder = Path(stack.enter_context(TemporaryDirectory(prefix="bench-")))
        self.stack, self.mongo, self.sizes, self.interval = stack, mongo, sizes, interval
        self.config, self.credentials = config, None
        self.db = mongo.new_database()
        stack.callback(mongo.client.drop_database, self.db)
        self.names = {
            pool: [f"{pool}-{n:08x}" for n in range(size)] for pool, size in sizes.items()
        }
        self.adapter = self.replica("adapter")
        self.client = Client(self.adapter.address)

    def replica(self, name):
        adapter = Adapter(
            self.folder,
            {pool: {"max": 10_000} for pool in self.sizes},
            name=name,
            mongo={"uri": self.mongo.uri, "database": self.db.name},
            reconcile={"interval": self.interval, "lostAfter": None, "leaseDuration": None},
        )
        adapter.configure(**self.config)
        self.stack.callback(adapter.close)
        return adapter

    def secure(self):
        """Turn on mutual TLS, for the baseline too. Call it before `start`."""
        issuer = authority()
        mount(self.folder / "tls", issuer.server_files())
        self.credentials = issuer.credentials(issuer.issue("cluster-autoscaler"))
        self.adapter.configure(grpc={"tls": tls_section(self.folder / "tls")})
        self.adapter.connect(self.credentials)
        self.client = Client(self.adapter.address, self.credentials)
        return self

    def backend(self, pool):
        folder = self.folder / "data" / "simulated" / "test"
        folder.mkdir(parents=True, exist_ok=True)
        return closing(sqlite3.connect(folder / f"{pool}.db", isolation_level="IMMEDIATE"))

    def fill_backend(self):
        for pool, names in self.names.items():
            with self.backend(pool) as db, db:
                db.execute(
                    "CREATE TABLE IF NOT EXISTS machines (name TEXT PRIMARY KEY, up_at REAL)"
                )
                db.executemany("INSERT INTO machines VALUES (?, 0)", [(name,) for name in names])

    def start(self):
        self.fill_backend()
        self.adapter.spawn()
        self.settle()
        return self

    def settle(self, machines=None):
        """Wait until every pool is listed and all its machines run."""

        def settled():
            pools = list(self.db.pools.find({"facts.listed": True}, {"earlierStamps": False}))
            equal = sum(pool["dsChecksum"] == pool["csChecksum"] for pool in pools)
            total = sum(pool["desiredCount"] for pool in pools)
            return equal == len(self.sizes) and machines in (None, total)

        self.adapter.until(settled, 600, "every pool to settle")

    def baseline(self):
        port, script = free_port(), Path(__file__).with_name("baseline.py")
        command = [sys.executable, script, f"127.0.0.1:{port}", self.mongo.uri, self.db.name]
        command += [self.folder / "tls"] if self.credentials else []
        server = Process(command, self.folder / "baseline.log").spawn()
        self.stack.callback(server.kill)
        server.until(lambda: listening(port))
        return Client(f"127.0.0.1:{port}", self.credentials)

    def cpu_time(self):
        """The adapter's, in all its threads."""
        return sum(psutil.Process(self.adapter.popen.pid).cpu_times()[:2])

    def memory(self):
        return psutil.Process(self.adapter.popen.pid).memory_info().rss


@contextmanager
def scene(mongo, sizes, interval="10s", **config):
    """`config` is top-level keys of the adapter's config."""
    with ExitStack() as stack:
        yield Scene(stack, mongo, sizes, interval, config)


def provider_id(pool, name):
    return f"simulated://test/{pool}/{name}"


def timed(work, *arguments):
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def in_turn(rounds, *measures):
    """The median of each measure. They take turns, so that noise affects them all alike."""
    samples = [[measure() for measure in measures] for _ in range(rounds)]
    return [median(column) for column in zip(*samples, strict=True)]
