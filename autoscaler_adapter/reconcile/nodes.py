"""The Node controller, which runs while the lease is held. Importing it loads lightkube."""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import cast

from autoscaler_adapter.config import KubernetesConfig
from autoscaler_adapter.core.model.conditions import Condition, ConditionType, Show
from autoscaler_adapter.core.model.errors import AdapterError, UnavailableError
from autoscaler_adapter.core.model.pool import Decision
from autoscaler_adapter.core.model.spec import PoolSpec
from autoscaler_adapter.core.nodes.actions import Fill, NodeAction, action_for, record_actions
from autoscaler_adapter.core.nodes.node import Node, NodeIndex
from autoscaler_adapter.core.nodes.registration import record_registration
from autoscaler_adapter.core.requests.identity import Identity, identify, plainly_in
from autoscaler_adapter.core.requests.sightings import pools_to_update, record_node
from autoscaler_adapter.kube.client import KubeError, connect
from autoscaler_adapter.kube.nodes import Nodes
from autoscaler_adapter.reconcile.waiting import wait_for
from autoscaler_adapter.reconcile.worker import ACTOR
from autoscaler_adapter.store import Lease, LeaseLostError, Store
from autoscaler_adapter.telemetry import log
from autoscaler_adapter.util.backoff import BACKEND_CALL, NO_RETRY, Backoff, Retry

_RECONNECT = Backoff(first=1, longest=30)
_IDLE_ROUND = 30.0  # for what falls due by time alone
_LEAST_REST = 0.2
_ACTIONS_PER_ENTRY = 50
_LOOKUPS_PER_TURN = 1_000  # of one Node in one pool, before others get the event loop

_CRASHED = AdapterError("the Node controller crashed", "see the log, and report it as a bug")


class NodeController:
    def __init__(
        self,
        access: KubernetesConfig,
        store: Store,
        specs: Callable[[], Mapping[str, PoolSpec]],
        show: Show,
    ) -> None:
        self._access, self._store, self._specs, self._show = access, store, specs, show
        self._woken = asyncio.Event()
        self._outages = 0
        self._shown: list[Condition] = []
        self._retries: dict[str, tuple[Retry, KubeError | None]] = {}  # by the Node's UID
        self._unrecorded: dict[str, list[NodeAction]] = {}
        store.on_change(lambda _: self.wake())

    def wake(self) -> None:
        self._woken.set()

    async def run(self, lease: Lease) -> None:
        """Until cancelled. Whatever goes wrong here stops nothing else."""
        try:
            while lease.remaining:
                try:
                    # Connect again after each failure, since the kubeconfig may have changed.
                    async with connect(self._access) as kube, asyncio.TaskGroup() as tasks:
                        nodes = Nodes(kube, self.wake)
                        tasks.create_task(nodes.follow())
                        tasks.create_task(self._loop(nodes, lease))
                except* KubeError as errors:
                    self._report(cast(KubeError, errors.exceptions[0]))
                except* LeaseLostError:
                    pass
                except* Exception:
                    log.exception("the Node controller crashed, and will be restarted")
                    self._report(_CRASHED)
                await self._record(lease)
                self._outages += 1
                await asyncio.sleep(_RECONNECT.delay(self._outages))
        finally:
            self._shown = []
            self._show(())

    async def _loop(self, nodes: Nodes, lease: Lease) -> None:
        while True:
            began = time.thread_time()
            if nodes.current:
                await self._act(nodes, lease)
                await self._record(lease)
                await self._check_registration(nodes, lease)
                self._outages = 0
                self._report(next((error for _, error in self._retries.values() if error), None))
            # However busy the cluster is, these rounds take a small share of a core.
            await asyncio.sleep(min(_LEAST_REST + 10 * (time.thread_time() - began), 5))
            waits = (retry.not_before - time.monotonic() for retry, _ in self._retries.values())
            joins = (spec.timeouts.join / 2 for spec in self._specs().values())
            await wait_for(self._woken, min([_IDLE_ROUND, *waits, *joins]))

    async def _act(self, nodes: Nodes, lease: Lease) -> None:
        pools = self._store.pools.values()
        index = NodeIndex(list(nodes.by_name.values()))
        holders = {held: [pool] for pool in pools for held in pool.machines.by_provider_id}
        per_turn = max(1, _LOOKUPS_PER_TURN // (len(pools) + 1))
        retries = {}
        unclear = (
            node
            for node in index.nodes
            if not plainly_in(holders.get(node.provider_id, ()), node.provider_id, node.name)
        )
        for count, seen in enumerate(unclear):
            if count % per_turn == 0:
                await asyncio.sleep(0)
            # Nothing is awaited between this decision and its request.
            if (node := nodes.by_name.get(seen.name)) is None:
                continue
            identity, now = identify(pools, node.ref, time.time()), time.monotonic()
            action = action_for(node, identity, self._specs(), index, time.time())
            if action is None:
                await self._remember(node, identity, lease)
                continue
            retry, error = self._retries.get(action.node.uid, (NO_RETRY, None))
            if now >= retry.not_before and nodes.current:
                try:
                    if await self._carry_out(nodes, action, lease):
                        if isinstance(action, Fill):
                            index.provider_ids.add(action.machine.provider_id)
                        continue
                    error = None  # the Node has changed, so the decision is made again
                except KubeError as refusal:
                    if refusal.status in (0, 401, 429):  # no other Node would fare better
                        raise
                    error = refusal
                retry = retry.after_failure(BACKEND_CALL, now)
            retries[action.node.uid] = retry, error
        self._retries = retries

    async def _carry_out(self, nodes: Nodes, action: NodeAction, lease: Lease) -> bool:
        lease.require()
        if not await nodes.carry_out(action, timeout=lease.remaining):
            return False
        done = self._unrecorded.setdefault(action.pool, [])
        done.append(action)
        if len(done) % _ACTIONS_PER_ENTRY == 0:
            await self._record(lease)
        return True

    async def _record(self, lease: Lease) -> None:
        """What MongoDB does not take now is kept for the next round."""
        for pool, done in list(self._unrecorded.items()):
            if not await self._write(pool, partial(record_actions, done=tuple(done)), lease):
                return
            del self._unrecorded[pool]

    async def _remember(self, node: Node, identity: Identity, lease: Lease) -> None:
        record = partial(record_node, identity=identity, node=node.ref, ready=node.ready)
        for pool in pools_to_update(identity, node.ref, time.time(), node.ready):
            await self._write(pool, record, lease)

    async def _check_registration(self, nodes: Nodes, lease: Lease) -> None:
        index = NodeIndex(list(nodes.by_name.values()))
        for name, spec in list(self._specs().items()):
            await asyncio.sleep(0)
            if record_registration(self._store.pool(name), time.time(), spec=spec, index=index):
                await nodes.probe()  # a frozen API server must not pass for missing Nodes
                index = NodeIndex(list(nodes.by_name.values()))
                if nodes.current:
                    record = partial(record_registration, spec=spec, index=index)
                    await self._write(name, record, lease)

    async def _write(self, pool: str, decision: Decision, lease: Lease) -> bool:
        with suppress(UnavailableError, LeaseLostError):
            await self._store.write(pool, decision, actor=ACTOR, fence=lease)
            return True
        return False

    def _report(self, error: AdapterError | None) -> None:
        kind = ConditionType.KUBERNETES_UNAVAILABLE
        shown = [kind.because(error.cause, error.hint)] if error else []
        if shown == self._shown:
            return
        self._shown = shown
        self._show(shown)
        if error:
            log.warning("the Node controller is failing", cause=error)
        else:
            log.info("the Node controller works again")
