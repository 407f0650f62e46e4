"""From a config to its store."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from autoscaler_adapter.config import Config
from autoscaler_adapter.store import Store
from autoscaler_adapter.store.embedded.mongod import attach_uri, private_mongod


@asynccontextmanager
async def open_store(config: Config, *, serving: bool = False) -> AsyncIterator[Store]:
    """`serve` runs the private mongod, if there is one, and loads later. A command attaches."""
    async with AsyncExitStack() as stack:
        if config.mongo:
            uri = config.mongo.uri
        elif serving:
            uri = await stack.enter_async_context(private_mongod(config.data_dir))
        else:
            uri = attach_uri(config.data_dir)
        store = Store(uri, config.mongo.database if config.mongo else "autoscaler", config.cluster)
        stack.push_async_callback(store.close)
        if not serving:
            await store.load()
        yield store
