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
from autoscaler_adapter.core.nodes.node import NodeIndex
from autoscaler_adapter.core.nodes.registration import record_registration, registration_changes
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
            waits = (retry.not_before - time.time() for retry, _ in self._retries.values())
            await wait_for(self._woken, min([_IDLE_ROUND, *waits]))

    async def _act(self, nodes: Nodes, lease: Lease) -> None:
        pools = self._store.pools.values()
        index = NodeIndex(list(nodes.by_name.values()))
        per_turn = max(1, _LOOKUPS_PER_TURN // (len(pools) + 1))
        retries = {}
        for count, seen in enumerate(index.unclaimed(pools)):
            if count % per_turn == 0:
                await asyncio.sleep(0)
            # Nothing is awaited between this decision and its request.
            node, now = nodes.by_name.get(seen.name), time.time()
            action = node and action_for(node, pools, self._specs(), index.provider_ids, now)
            if not action:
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

    async def _check_registration(self, nodes: Nodes, lease: Lease) -> None:
        index = NodeIndex(list(nodes.by_name.values()))
        for name in list(self._specs()):
            await asyncio.sleep(0)
            wrong = registration_changes(self._store.pool(name), index, time.time())
            if any(not machine.unregistered for machine in wrong):
                await nodes.probe()
                index = NodeIndex(list(nodes.by_name.values()))
            if wrong and nodes.current:
                await self._write(name, partial(record_registration, index=index), lease)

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
