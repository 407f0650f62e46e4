"""Wiring, start and shutdown."""

import asyncio
import gc
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

import structlog

from autoscaler_adapter.config import Config
from autoscaler_adapter.reconcile.leader import Reconciler
from autoscaler_adapter.reconcile.liveness import Liveness
from autoscaler_adapter.rpc.offers import Offers
from autoscaler_adapter.rpc.provider import Provider
from autoscaler_adapter.rpc.server import SERVICE_NAME, Server
from autoscaler_adapter.store import Store
from autoscaler_adapter.store.local import attach_uri, private_mongod

_LOCAL_DATABASE = "autoscaler"

log = structlog.get_logger()


@asynccontextmanager
async def open_store(config: Config) -> AsyncIterator[Store]:
    """The loaded store, for a command. A private mongod belongs to `serve`; this attaches to it."""
    async with _store(
        config, config.mongo.uri if config.mongo else attach_uri(config.data_dir)
    ) as store:
        await store.load()
        yield store


async def serve(config: Config) -> None:
    """Run until SIGTERM or SIGINT."""
    service = asyncio.create_task(_run(config))

    def stop() -> None:
        if not service.cancelling():
            log.info("stopping")
            service.cancel()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    with suppress(asyncio.CancelledError):
        await service
    log.info("stopped")


async def _run(config: Config) -> None:
    name = f"{socket.gethostname()}-{os.getpid()}"
    # Things stop in the reverse order: calls, then backends and the lease, then MongoDB.
    async with AsyncExitStack() as stack:
        if config.mongo:
            uri = config.mongo.uri
        else:
            uri = await stack.enter_async_context(private_mongod(config.data_dir))
        store = await stack.enter_async_context(_store(config, uri))
        liveness = Liveness(store, name)
        reconciler = Reconciler(config, store, name)
        server = Server(config, Provider(Offers(config, store), store, liveness.refreshed))

        loops = [
            await stack.enter_async_context(_running(loop))
            for loop in (store.follow(), liveness.run(), reconciler.run())
        ]
        stack.push_async_callback(server.stop)
        await server.start()
        await stack.enter_async_context(_running(_announce(config, store, server, name)))
        # None of them returns, so this ends with the first that fails.
        ended, _ = await asyncio.wait(loops, return_when=asyncio.FIRST_COMPLETED)
        ended.pop().result()


async def _announce(config: Config, store: Store, server: Server, name: str) -> None:
    gc.freeze()  # or every full collection would walk all the imported modules, and stall reads
    await store.loaded.wait()
    await server.mark_serving()
    log.info("serving", address=server.address, cluster=config.cluster, replica=name)
    if sys.stderr.isatty():
        tls = config.grpc.tls and "-cacert ca.crt -cert client.crt -key client.key"
        call = f"grpcurl {tls or '-plaintext'} {server.address} {SERVICE_NAME}/NodeGroups"
        sys.stderr.write(f"\nTry it:\n  {call}\n\n")


@asynccontextmanager
async def _store(config: Config, uri: str) -> AsyncIterator[Store]:
    store = Store(uri, config.mongo.database if config.mongo else _LOCAL_DATABASE, config.cluster)
    try:
        yield store
    finally:
        await store.close()


@asynccontextmanager
async def _running(work: Coroutine[Any, Any, None]) -> AsyncIterator[asyncio.Task[None]]:
    task = asyncio.create_task(work)
    try:
        yield task
    finally:
        task.cancel()
        await asyncio.wait([task])
