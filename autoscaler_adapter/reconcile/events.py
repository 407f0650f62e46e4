"""The controller that turns changes to pools, Nodes and replicas into Events."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress

from autoscaler_adapter.core.model.conditions import Condition
from autoscaler_adapter.core.model.errors import UnavailableError
from autoscaler_adapter.core.model.pool import Pool
from autoscaler_adapter.core.model.replica import cluster_conditions
from autoscaler_adapter.core.model.spec import PoolSpec
from autoscaler_adapter.core.nodes.events import (
    cluster_events,
    join_events,
    pool_condition_events,
    replacement_events,
)
from autoscaler_adapter.core.nodes.node import Node, NodeIndex
from autoscaler_adapter.reconcile.controller import Controller, Round
from autoscaler_adapter.reconcile.event_sender import EventSender
from autoscaler_adapter.store import Store
from autoscaler_adapter.telemetry import log

_REPLICAS_INTERVAL = 5.0


class EventController(Controller):
    """For one term as leader. The pools and Nodes that it finds at first are not news."""

    def __init__(
        self, store: Store, specs: Callable[[], Mapping[str, PoolSpec]], sender: EventSender
    ) -> None:
        self._store, self._specs, self._sender = store, specs, sender
        self._pools = dict(store.pools)
        self._changed: set[str] = set()
        self._woken = asyncio.Event()
        self._index: NodeIndex | None = None
        self._joined: set[str] = set()  # the UIDs of Nodes
        self._ready: dict[str, Node] = {}  # the others that are Ready, by providerID

    def pool_changed(self, name: str) -> None:
        self._changed.add(name)
        self._woken.set()

    async def run(self) -> None:
        """Until cancelled. Rounds stop while Nodes cannot be watched, and these loops do not."""
        loops = self._follow_pools, self._follow_replicas, self._sender.run
        await asyncio.gather(*map(_survive, loops))

    async def reconcile(self, context: Round) -> None:
        if context.index is not self._index:
            nodes = context.index.nodes
            present = {node.uid for node in nodes}
            self._joined = present if self._index is None else self._joined & present
            self._ready = {n.provider_id: n for n in nodes if n.ready and n.uid not in self._joined}
            self._index = context.index
        events = list(join_events(context.pools.values(), self._ready)) if self._ready else []
        for node in {event.node for event in events if event.node}:
            self._joined.add(self._ready.pop(node.provider_id).uid)
        self._sender.add(events)

    async def _follow_pools(self) -> None:
        while True:
            await self._woken.wait()
            self._woken.clear()
            while self._changed:
                name = self._changed.pop()
                before, after = self._pools.get(name) or Pool(name), self._store.pool(name)
                self._pools[name] = after
                spec = self._specs().get(name)
                self._sender.add(replacement_events(before, after, self._index or NodeIndex(())))
                self._sender.add(pool_condition_events(before, after, spec, time.time()))

    async def _follow_replicas(self) -> None:
        """The cluster's conditions are stored nowhere, so each leader reports them once."""
        before: Sequence[Condition] = ()
        while True:
            with suppress(UnavailableError):
                after = cluster_conditions(await self._store.replicas(), "this one", time.time())
                self._sender.add(cluster_events(before, after))
                before = after
            await asyncio.sleep(_REPLICAS_INTERVAL)


async def _survive(loop: Callable[[], Awaitable[None]]) -> None:
    """A bug here must neither end the leader's term nor fill the log."""
    try:
        await loop()
    except Exception:
        log.exception("Events are incomplete until the leader changes; report this as a bug")
