"""From a config to its store."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial

from autoscaler_adapter.config import Config, ConfigError
from autoscaler_adapter.config.incident import load_location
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
        database = config.mongo.database if config.mongo else "autoscaler"
        store = Store(uri, database, config.cluster, partial(_current_uri, config, uri))
        stack.push_async_callback(store.close)
        if not serving:
            await store.load()
        yield store


def _current_uri(config: Config, at_start: str) -> str:
    """The URI that the config file gives now, if the file still means the same records."""
    with suppress(ConfigError):
        now = load_location(config.path)
        was, mongo = config.mongo, now.mongo
        if was and mongo and (now.cluster, mongo.database) == (config.cluster, was.database):
            return mongo.uri
    return at_start
