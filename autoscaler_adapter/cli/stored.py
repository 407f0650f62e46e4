"""What the commands that use the stored state share. It is slow to import."""

import getpass
import os
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from autoscaler_adapter.cli.options import require_known
from autoscaler_adapter.config import Config, load
from autoscaler_adapter.status import pool_names
from autoscaler_adapter.store import Store
from autoscaler_adapter.store.opening import open_store


@asynccontextmanager
async def opened(config_file: Path, pool: str | None = None) -> AsyncIterator[tuple[Config, Store]]:
    """The config and its store. A `pool` that is in neither is a usage error."""
    config = load(config_file)
    async with open_store(config) as store:
        if pool is not None:
            require_pool(config, store, pool)
        yield config, store


def require_pool(config: Config, store: Store, name: str) -> None:
    require_known(name, pool_names(config, store), f"the cluster {config.cluster}")


def actor() -> str:
    """Who history says made a change."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = str(os.getuid())
    return f"cli:{user}@{socket.gethostname()}"
