"""The server that the adapter is measured against. Each call does only what cannot be avoided.

Run as: baseline.py ADDRESS MONGO_URI DATABASE [TLS_FOLDER]
"""

import secrets
import sys
import time
from pathlib import Path

import grpc
import pymongo
import uvloop
from motor.motor_asyncio import AsyncIOMotorClient
from pymongo import InsertOne, ReplaceOne, WriteConcern
from pymongo.read_concern import ReadConcern

SERVICE = "clusterautoscaler.cloudprovider.v1.externalgrpc.CloudProvider"


def mutual_tls(folder):
    key, cert, ca = (Path(folder, name).read_bytes() for name in ("tls.key", "tls.crt", "ca.crt"))
    return grpc.ssl_server_credentials([(key, cert)], ca, require_client_auth=True)


async def main(address, uri, name, tls_folder=None):
    client = AsyncIOMotorClient(uri, w="majority", readConcernLevel="majority")
    real, scratch = client[name], client[f"{name}_bare"]
    ready = b""
    samples = {}

    async def nothing(request, context):
        return b""

    async def keep_bytes(request, context):
        nonlocal ready
        ready = request
        return b""

    async def ready_bytes(request, context):
        return ready

    async def one_query(request, context):
        await real.pools.find({}, ["revision", "stamp"]).batch_size(5000).to_list(None)
        return b""

    async def bare_transaction(request, context):
        """An increase's three statements, on the adapter's documents and indexes. Self-timed."""
        if not samples:
            for kind, match in (
                ("pools", {}),
                ("machines", {}),
                ("history", {"action": "increase"}),
            ):
                samples[kind] = await real[kind].find_one(match, {"_id": False})
                await scratch[kind].insert_one({"_id": "first", **samples[kind]})
                for index in (await real[kind].index_information()).values():
                    await scratch[kind].create_index(index["key"])
        key, started = secrets.token_hex(12), time.perf_counter()
        unchanged = {"_id": "first", "revision": samples["pools"]["revision"]}
        writes = {
            "pools": ReplaceOne(unchanged, samples["pools"] | {"stamp": key}),
            "machines": ReplaceOne({"_id": key}, samples["machines"], upsert=True),
            "history": InsertOne({"_id": key, **samples["history"]}),
        }
        with pymongo.timeout(5):
            session = await client.start_session()
            session.start_transaction(ReadConcern("snapshot"), WriteConcern("majority"))
            for kind, write in writes.items():
                await scratch[kind].bulk_write([write], session=session)
            await session.commit_transaction()
            await session.end_session()
        return str(time.perf_counter() - started).encode()

    methods = {
        "NodeGroupForNode": nothing,
        "NodeGroupGetOptions": nothing,
        "Keep": keep_bytes,
        "NodeGroupNodes": ready_bytes,
        "Refresh": one_query,
        "Transaction": bare_transaction,
    }
    handlers = {name: grpc.unary_unary_rpc_method_handler(f) for name, f in methods.items()}
    server = grpc.aio.server()
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])
    if tls_folder:
        server.add_secure_port(address, mutual_tls(tls_folder))
    else:
        server.add_insecure_port(address)
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
