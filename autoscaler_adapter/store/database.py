"""The connection to MongoDB: collections, deadlines and transactions."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

import pymongo
from motor.motor_asyncio import AsyncIOMotorClient, AsyncIOMotorClientSession
from pymongo import IndexModel, ReadPreference, WriteConcern
from pymongo.errors import PyMongoError
from pymongo.read_concern import ReadConcern

from autoscaler_adapter.core.model.errors import AdapterError, UnavailableError
from autoscaler_adapter.core.model.index import REMEMBERED_FOR
from autoscaler_adapter.store.schema.codec import Document
from autoscaler_adapter.telemetry import log, redact
from autoscaler_adapter.util.text import clip

Session = AsyncIOMotorClientSession

TIMEOUT = 10.0
"""For work that no caller is waiting on."""

_HISTORY_KEPT = 90 * 24 * 3600
_TRANSACTIONS_AT_ONCE = 32  # half of Motor's threads, so that a renewal of the lease finds one
_CLEANUP_TIMEOUT = 1.0
# A live replica is between two statements of a transaction for milliseconds.
_ORPHANED_AFTER = 1.0


@contextmanager
def within(seconds: float) -> Iterator[None]:
    """Bound the MongoDB calls in the block, and report their failure in our terms."""
    if seconds <= 0:  # which PyMongo would take for no limit
        raise UnavailableError("MongoDB did not answer in time")
    try:
        with pymongo.timeout(seconds):
            yield
    except PyMongoError as error:
        cause = clip(
            redact(str(error)).split(" (configured timeouts")[0].split(", Timeout:")[0], 300
        )
        raise UnavailableError(
            f"MongoDB is unavailable ({cause})", "check that it runs, and mongo.uri"
        ) from error


class Database:
    """One cluster's share of a database."""

    def __init__(self, uri: str, name: str, cluster: str) -> None:
        self.cluster = cluster
        self._app_name = f"autoscaler-adapter/{cluster}"
        try:
            self._client = AsyncIOMotorClient[Document](
                uri,
                appname=self._app_name,
                w="majority",
                readConcernLevel="majority",
                readPreference="primary",
                tz_aware=True,
                unicode_decode_error_handler="replace",  # or one bad record fails every load
            )
            self.root = self._client[name]
        except (PyMongoError, ValueError, OSError) as error:
            raise AdapterError(
                f"cannot use mongo.uri ({redact(str(error))})", "correct it"
            ) from None
        self._transactions = asyncio.Semaphore(_TRANSACTIONS_AT_ONCE)
        self.pools = self.root.pools
        self.machines = self.root.machines
        self.tombstones = self.root.gone
        self.history = self.root.history
        self.leases = self.root.leases
        self.replicas = self.root.replicas

    def key(self, *parts: str) -> str:
        return "/".join((self.cluster, *parts))

    @property
    def keys(self) -> Document:
        """Matches every `key` of this cluster: "0" follows "/"."""
        return {"$gt": f"{self.cluster}/", "$lt": f"{self.cluster}0"}

    async def require_transactions(self) -> None:
        with within(TIMEOUT / 2):
            hello = await self._client.admin.command("hello")
        if hello.get("isreplicaset"):
            raise UnavailableError(
                "MongoDB is starting, or is in no replica set yet",
                "if it is new, run `rs.initiate()` once",
            )
        if "setName" not in hello and hello.get("msg") != "isdbgrid":
            raise AdapterError(
                "MongoDB is a standalone server, which has no transactions",
                "restart it with `--replSet rs0` and run `rs.initiate()` once (one member is "
                "enough), or leave `mongo` out of the config to use a private one",
            )

    async def create_indexes(self) -> None:
        by_revision = IndexModel(["cluster", "pool", "revision"])
        with within(TIMEOUT):
            await self.machines.create_indexes([by_revision])
            await self.tombstones.create_indexes([by_revision, _expiry(REMEMBERED_FOR)])
            await self.replicas.create_indexes([_expiry(REMEMBERED_FOR)])
            await self.history.create_indexes(
                [
                    IndexModel(["cluster", "storedAt", "revision", "order"]),
                    IndexModel(["cluster", "pool", "storedAt", "revision", "order"]),
                    _expiry(_HISTORY_KEPT),
                ]
            )

    @asynccontextmanager
    async def transaction(self, deadline: float) -> AsyncIterator[Session]:
        """One attempt at a transaction. If it raises, it may yet have committed.

        Use it only under `Tasks`: cancelling an await does not stop Motor's thread.
        """
        async with self._transactions:
            with within(deadline - time.monotonic()):
                session = await self._client.start_session()
            in_doubt = False
            try:
                with within(deadline - time.monotonic()):
                    session.start_transaction(
                        ReadConcern("snapshot"), WriteConcern("majority"), ReadPreference.PRIMARY
                    )
                    yield session
                    in_doubt = True
                    await session.commit_transaction()
                    in_doubt = False
            finally:
                # With time of its own: past the deadline no abort is sent, and the locks stay.
                if in_doubt:  # once it has tried to commit, PyMongo no longer aborts
                    with suppress(UnavailableError), within(_CLEANUP_TIMEOUT):
                        await self._client.admin.command("killSessions", [session.session_id])
                with suppress(UnavailableError), within(_CLEANUP_TIMEOUT):
                    await session.end_session()

    async def end_orphans(self) -> None:
        """Abort the transactions of dead or frozen replicas, whose locks last over a minute.

        Ending a live one by mistake is safe: it is retried.
        """
        pipeline: list[Document] = [
            {"$currentOp": {"idleSessions": True, "allUsers": False}},
            {
                "$match": {
                    "appName": self._app_name,
                    "active": False,
                    "transaction.timeInactiveMicros": {"$gt": _ORPHANED_AFTER * 1e6},
                }
            },
        ]
        admin = self._client.get_database("admin", read_concern=ReadConcern("local"))
        with suppress(UnavailableError), within(_CLEANUP_TIMEOUT):
            if orphans := await admin.aggregate(pipeline).to_list(None):
                await admin.command("killSessions", [{"id": op["lsid"]["id"]} for op in orphans])
                log.warning("ended transactions that a replica left open", count=len(orphans))

    def close(self) -> None:
        with pymongo.timeout(_CLEANUP_TIMEOUT):
            self._client.close()


def _expiry(seconds: float) -> IndexModel:
    return IndexModel("storedAt", expireAfterSeconds=int(seconds))
