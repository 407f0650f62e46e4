"""The loop that tends Node objects while the lease is held. Importing it loads lightkube."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

import structlog

from autoscaler_adapter.config import KubernetesConfig
from autoscaler_adapter.core.model.conditions import Condition, ConditionType
from autoscaler_adapter.core.model.errors import UnavailableError
from autoscaler_adapter.core.model.pool import Decision
from autoscaler_adapter.core.model.spec import PoolSpec
from autoscaler_adapter.core.nodes.actions import (
    Fill,
    NodeAction,
    NodeIndex,
    action_for,
    misjudged,
    record_actions,
    record_registration,
)
from autoscaler_adapter.kube.client import KubeError, connect
from autoscaler_adapter.kube.nodes import Nodes
from autoscaler_adapter.reconcile.waiting import wait_for
from autoscaler_adapter.reconcile.worker import ACTOR
from autoscaler_adapter.store import Lease, LeaseLostError, Store
from autoscaler_adapter.util.backoff import BACKEND_CALL, NO_RETRY, Backoff, Retry

_RECONNECT = Backoff(first=1, longest=30)
_IDLE_ROUND = 30.0  # for what falls due by time alone
_LEAST_REST = 0.2
_CHORES_PER_ENTRY = 50
_LOOKUPS_PER_TURN = 1_000  # of one Node in one pool, before others get the event loop

log = structlog.get_logger()


class NodeController:
    def __init__(
        self,
        access: KubernetesConfig,
        store: Store,
        specs: Callable[[], Mapping[str, PoolSpec]],
        show: Callable[[Sequence[Condition]], None],
    ) -> None:
        self._access, self._store, self._specs, self._show = access, store, specs, show
        self._woken = asyncio.Event()
        self._outages = 0
        self._shown = ""
        self._retries: dict[str, tuple[Retry, str]] = {}  # by the Node's UID, with the cause
        self._unrecorded: dict[str, list[NodeAction]] = {}
        store.on_change(lambda _: self.wake())

    def wake(self) -> None:
        self._woken.set()

    async def run(self, lease: Lease) -> None:
        """Until cancelled. Whatever goes wrong here stops nothing else."""
        try:
            while lease.remaining:
                try:
                    # Anew after each failure, since the cure may be a new kubeconfig.
                    async with connect(self._access) as kube, asyncio.TaskGroup() as tasks:
                        nodes = Nodes(kube, self.wake)
                        tasks.create_task(nodes.follow())
                        tasks.create_task(self._tend(nodes, lease))
                except* KubeError as errors:
                    self._report(str(errors.exceptions[0]))
                except* LeaseLostError:
                    pass
                except* Exception:
                    log.exception("tending Nodes crashed, and will be restarted")
                    self._report("tending Nodes crashed; see the log, and report it as a bug")
                await self._record(lease)
                self._outages += 1
                await asyncio.sleep(_RECONNECT.delay(self._outages))
        finally:
            self._shown = ""
            self._show(())

    async def _tend(self, nodes: Nodes, lease: Lease) -> None:
        while True:
            began = time.thread_time()
            if nodes.current:
                await self._do_chores(nodes, lease)
                await self._record(lease)
                await self._check_registration(nodes, lease)
                self._outages = 0
                self._report(next((cause for _, cause in self._retries.values() if cause), ""))
            # However busy the cluster is, these rounds take a small share of a core.
            await asyncio.sleep(min(_LEAST_REST + 10 * (time.thread_time() - began), 5))
            waits = (retry.not_before - time.time() for retry, _ in self._retries.values())
            await wait_for(self._woken, min([_IDLE_ROUND, *waits]))

    async def _do_chores(self, nodes: Nodes, lease: Lease) -> None:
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
            retry, cause = self._retries.get(action.node.uid, (NO_RETRY, ""))
            if now < retry.not_before or not nodes.current:
                retries[action.node.uid] = retry, cause
            elif (failure := await self._attempt(nodes, action, lease)) is not None:
                retries[action.node.uid] = retry.after_failure(BACKEND_CALL, now), failure
            elif isinstance(action, Fill):
                index.provider_ids.add(action.machine.provider_id)
        self._retries = retries

    async def _attempt(self, nodes: Nodes, action: NodeAction, lease: Lease) -> str | None:
        """None once it is done; else the cause, which is empty if the Node only changed."""
        lease.require()
        try:
            if not await nodes.carry_out(action, timeout=lease.remaining):
                return ""
        except KubeError as error:
            if error.status in (0, 401, 429):  # no other Node would fare better
                raise
            return str(error)
        done = self._unrecorded.setdefault(action.pool, [])
        done.append(action)
        if len(done) % _CHORES_PER_ENTRY == 0:
            await self._record(lease)
        return None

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
            wrong = misjudged(self._store.pool(name), index, time.time())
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

    def _report(self, trouble: str) -> None:
        if trouble == self._shown:
            return
        self._shown = trouble
        self._show([Condition(ConditionType.KUBERNETES_UNAVAILABLE, trouble)] if trouble else [])
        if trouble:
            log.warning("cannot tend Nodes", cause=trouble)
        else:
            log.info("tending Nodes again")
