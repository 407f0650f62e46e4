"""What the commands that use the stored state have in common."""

import getpass
import logging
import os
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

import uvloop

from autoscaler_adapter.cli.options import require_known
from autoscaler_adapter.config import Config, load
from autoscaler_adapter.store import Store
from autoscaler_adapter.store.opening import open_store
from autoscaler_adapter.telemetry import configure_logging

T = TypeVar("T")


def with_store(config_file: Path, work: Callable[[Config, Store], Awaitable[T]]) -> T:
    configure_logging(logging.ERROR)
    config = load(config_file)

    async def run() -> T:
        async with open_store(config) as store:
            return await work(config, store)

    return uvloop.run(run())


def actor() -> str:
    """Who history says made a change."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = str(os.getuid())
    return f"cli:{user}@{socket.gethostname()}"


def pool_names(config: Config, store: Store) -> list[str]:
    """The configured pools in the file's order, then those that are only stored."""
    return [*config.specs, *sorted(store.pools.keys() - config.specs.keys())]


def require_pool(config: Config, store: Store, name: str) -> None:
    require_known(name, pool_names(config, store), f"the cluster {config.cluster}")
