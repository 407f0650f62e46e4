"""From a config to its store."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from autoscaler_adapter.config import Config
from autoscaler_adapter.store import Store
from autoscaler_adapter.store.embedded.mongod import attach_uri, private_mongod

_LOCAL_DATABASE = "autoscaler"


@asynccontextmanager
async def open_store(config: Config) -> AsyncIterator[Store]:
    """The loaded store, for a command. A private mongod belongs to `serve`; this attaches to it."""
    uri = config.mongo.uri if config.mongo else attach_uri(config.data_dir)
    async with _store(config, uri) as store:
        await store.load()
        yield store


@asynccontextmanager
async def serving_store(config: Config) -> AsyncIterator[Store]:
    """The store for `serve`, not loaded yet, with the private mongod if the config names none."""
    async with AsyncExitStack() as stack:
        if config.mongo:
            uri = config.mongo.uri
        else:
            uri = await stack.enter_async_context(private_mongod(config.data_dir))
        yield await stack.enter_async_context(_store(config, uri))


@asynccontextmanager
async def _store(config: Config, uri: str) -> AsyncIterator[Store]:
    store = Store(uri, config.mongo.database if config.mongo else _LOCAL_DATABASE, config.cluster)
    try:
        yield store
    finally:
        await store.close()
