"""`verify --repair`: rebuilding a corrupt pool from what its backend lists."""

from contextlib import aclosing
from functools import partial

from autoscaler_adapter.config import Config
from autoscaler_adapter.core.sync.repair import repair
from autoscaler_adapter.drivers.runner import DriverRunner
from autoscaler_adapter.reconcile.claims import Claims
from autoscaler_adapter.store import Store


async def repair_pool(config: Config, store: Store, name: str, actor: str) -> None:
    """`name` must be in the config. Needs no lease: the leader leaves a corrupt pool alone."""
    async with aclosing(DriverRunner(config, name)) as backend:
        listing = await backend.list()
    with Claims(store, config.specs).for_pool(name) as owner:
        decision = partial(repair, spec=config.specs[name], listing=listing, owner=owner)
        await store.write(name, decision, actor=actor)
