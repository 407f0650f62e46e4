"""A real replica set on loopback, whose members a test can kill, freeze and restart."""

import contextlib
import shutil
import uuid

import pymongo
import pytest
from pymongo.errors import PyMongoError

from tests.support.process import Process, free_port, listening
from tests.support.tools import tool
from tests.support.waiting import until

SET_NAME = "test"


class Member(Process):
    def __init__(self, folder, name, *arguments, set_name=SET_NAME):
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.data = folder / name
        self.data.mkdir(parents=True)
        command = [
            tool("mongod"),
            f"--replSet={set_name}",
            "--bind_ip=127.0.0.1",
            f"--port={self.port}",
            f"--dbpath={self.data}",
            "--nounixsocket",
            "--quiet",
            "--wiredTigerCacheSizeGB=0.25",
            "--oplogSize=64",
            "--setParameter=enableTestCommands=1",
            "--setParameter=diagnosticDataCollectionEnabled=false",
            "--setParameter=shutdownTimeoutMillisForSignaledShutdown=0",
            # Or a secondary goes on waiting for a frozen primary, long after the election.
            "--setParameter=oplogNetworkTimeoutBufferSeconds=1",
            "--setParameter=oplogFetcherSteadyStateMaxFetcherRestarts=0",
            *arguments,
        ]
        super().__init__(command, folder / f"{name}.log")

    def command_directly(self, *command, **arguments):
        with pymongo.MongoClient(self.address, directConnection=True, timeoutMS=60_000) as client:
            return client.admin.command(*command, **arguments)

    def is_primary(self):
        with contextlib.suppress(PyMongoError), pymongo.timeout(1):
            return self.running and self.command_directly("hello")["isWritablePrimary"]
        return False

    def wait_listening(self):
        self.until(lambda: listening(self.port), 60, "mongod to listen")

    def restart(self):
        self.stop()
        self.spawn().wait_listening()


class ReplicaSet:
    """Use it as a context manager. A test that breaks members needs a set of its own."""

    def __init__(self, folder, members=1, arguments=(), name=SET_NAME):
        self.name = name
        self.members = [
            Member(folder, f"mongod-{n}", *arguments, set_name=name) for n in range(members)
        ]
        hosts = ",".join(member.address for member in self.members)
        self.uri = f"mongodb://{hosts}/?replicaSet={name}"
        self.client = pymongo.MongoClient(self.uri, w="majority", tz_aware=True, connect=False)

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            undo.push(self)
            for member in self.members:
                member.spawn()
            for member in self.members:
                member.wait_listening()
            self.initiate()
            undo.pop_all()
        return self

    def initiate(self):
        config = {
            "_id": self.name,
            "members": [{"_id": n, "host": m.address} for n, m in enumerate(self.members)],
            "settings": {"electionTimeoutMillis": 2000, "heartbeatIntervalMillis": 500},
        }
        self.members[0].command_directly("replSetInitiate", config)
        self.primary()

    def __exit__(self, *_):
        with pymongo.timeout(1):
            self.client.close()
        for member in self.members:
            member.kill()
            shutil.rmtree(member.data)

    def primary(self):
        """The member that takes writes, once there is one."""
        return until(lambda: next(filter(Member.is_primary, self.members), None), 60, "a primary")

    def new_database(self):
        return self.client[f"test_{uuid.uuid4().hex[:12]}"]

    @contextlib.contextmanager
    def failing(self, mode, **data):
        """Turn on the `failCommand` failpoint, as in `failing({"times": 2}, errorCode=112, …)`."""

        def configure(**settings):
            return self.client.admin.command("configureFailPoint", "failCommand", **settings)

        fired = configure(mode=mode, data=data)["count"]
        try:
            yield
        finally:
            fired = configure(mode="off")["count"] - fired
        assert fired, "the failpoint was never reached"


@pytest.fixture(scope="session")
def mongo(tmp_path_factory):
    """One member, shared by the tests of one pytest process."""
    with ReplicaSet(tmp_path_factory.mktemp("mongo")) as replica_set:
        yield replica_set


@pytest.fixture
def database(mongo):
    """An empty database for this test alone."""
    database = mongo.new_database()
    yield database
    mongo.client.drop_database(database)
