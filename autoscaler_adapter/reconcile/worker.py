"""One pool's loop. The core says what is due; this lists, calls and stores the outcomes."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import structlog

from autoscaler_adapter.config import Config
from autoscaler_adapter.core.model.errors import ErrorKind, Fault, UnavailableError
from autoscaler_adapter.core.model.history import Verdict
from autoscaler_adapter.core.model.limits import MACHINES_PER_WRITE
from autoscaler_adapter.core.model.listing import Listing
from autoscaler_adapter.core.model.pool import Decision, Pool
from autoscaler_adapter.core.sync.observe import listing_failed, observe
from autoscaler_adapter.core.sync.plan import (
    Call,
    Progress,
    call_begun,
    call_ended,
    due_calls,
    listing_due_at,
    retry_due_at,
)
from autoscaler_adapter.core.sync.review import announce, announce_corruption, review
from autoscaler_adapter.drivers import DriverError
from autoscaler_adapter.drivers.runner import DriverRunner
from autoscaler_adapter.reconcile.claims import Claims
from autoscaler_adapter.reconcile.waiting import Turnstile, wait_for
from autoscaler_adapter.store import Lease, LeaseLostError, Store

ACTOR = "reconciler"
_CRASHED = Fault(ErrorKind.TRANSIENT, "its worker crashed; see the log, and report it as a bug")

log = structlog.get_logger()


class PoolWorker:
    def __init__(
        self,
        name: str,
        config: Config,
        store: Store,
        lease: Lease,
        claims: Claims,
        turnstile: Turnstile,
    ) -> None:
        self._name = name
        self._store, self._lease, self._claims = store, lease, claims
        self._turnstile = turnstile  # shared, since many pools fall due together
        self._backend = DriverRunner(config, name)
        self._spec, self._interval = config.specs[name], config.reconcile.interval
        self._progress = Progress()
        self._reloads = 0
        self._woken = asyncio.Event()
        self._listing = self._reviewing = False
        self._reviewed: object = None
        self._review_at = 0.0
        self._last_seen = store.pool(name)
        self._corruption_announced = ""
        self._warned: Sequence[str] = ()

    def wake(self) -> None:
        self._woken.set()

    def configure(self, config: Config) -> None:
        self._backend.configure(config)
        self._spec, self._interval = config.specs[self._name], config.reconcile.interval
        self._progress = replace(self._progress, listing=None)  # it may be of another backend
        self._reloads += 1
        self.wake()

    async def run(self) -> None:
        """Until cancelled, which also cancels every backend call."""
        try:
            async with asyncio.TaskGroup() as tasks:
                while self._lease.remaining:
                    wake_at = self._start_due_work(tasks, time.time())
                    await wait_for(self._woken, min(wake_at - time.time(), self._interval))
        except Exception:
            # A bug that this pool's state sets off stops it alone, until the leader restarts it.
            log.exception("a pool's worker crashed, and will be restarted", pool=self._name)
            with suppress(Exception):
                crashed = partial(listing_failed, fault=_CRASHED)
                await self._store.write(self._name, crashed, actor=ACTOR, fence=self._lease)
        finally:
            await self._backend.aclose()

    def _start_due_work(self, tasks: asyncio.TaskGroup, now: float) -> float:
        """Returns when more will be due. Nothing here waits, so no step holds up another."""
        pool = self._current_pool()
        calls = due_calls(pool, self._spec, self._progress, now, self._backend.concurrency)
        self._progress = self._progress.begun(calls)
        for call in calls:
            tasks.create_task(self._call(call))

        wake_at = retry_due_at(pool, self._progress, now)
        state = pool.stamps, pool.corruption
        if not self._reviewing and (state != self._reviewed or now >= self._review_at):
            self._reviewing, self._reviewed, self._review_at = True, state, wake_at
            tasks.create_task(self._review())

        if not self._listing:
            list_at = listing_due_at(pool, self._spec, self._progress, now, self._interval)
            if list_at > now:
                return min(wake_at, list_at)
            self._listing = True
            tasks.create_task(self._list())
        return wake_at

    def _current_pool(self) -> Pool:
        pool, stamps = self._store.pool(self._name), self._last_seen.stamps
        if stamps and stamps[0] not in pool.stamps:
            # Dropped or restored: these records have not been held against a listing.
            self._progress = replace(self._progress, listing=None)
        self._last_seen = pool
        return pool

    async def _list(self) -> None:
        await self._turnstile.wait()
        reloads = self._reloads
        try:
            try:
                listing = await self._backend.list()
            except DriverError as error:
                self._not_listed(error.retry_after)
                await self._write(partial(listing_failed, fault=error.fault))
            else:
                await self._observe(listing)
                if reloads != self._reloads:  # meanwhile, so it may be of another backend
                    self._progress = replace(self._progress, listing=None)
        except (UnavailableError, LeaseLostError):
            self._not_listed()
        finally:
            self._listing = False
            self._woken.set()

    def _not_listed(self, wait: float = 0.0) -> None:
        self._progress = self._progress.not_listed(time.time(), self._interval, wait)

    async def _observe(self, listing: Listing) -> None:
        await self._turnstile.wait()
        with self._claims.for_pool(self._name) as owner:
            # Two pools come to hold one id only by a start, a reload or a restore.
            recheck = self._progress.listing is None
            decision = partial(
                observe, spec=self._spec, listing=listing, owner=owner, recheck=recheck
            )
            while True:
                steps = (await self._write(decision)).steps
                if not steps or len(steps[0].entry.machines) < MACHINES_PER_WRITE:
                    break
        self._progress = self._progress.listed(listing, self._current_pool(), time.time())
        warnings = listing.group.warnings if listing.group else ()
        for warning in set(warnings).difference(self._warned):
            log.warning(warning, pool=self._name)
        self._warned = warnings

    async def _call(self, call: Call) -> None:
        failed, wait = True, 0.0
        try:
            if call.write and not await self._store_write(call):
                return
            self._lease.require()
            fault = None
            try:
                await self._backend.send(call)
            except DriverError as error:
                fault, wait = error.fault, error.retry_after
            await self._write(partial(call_ended, spec=self._spec, call=call, fault=fault))
            failed = fault is not None
        except (UnavailableError, LeaseLostError):
            pass  # the outcome is not stored, so the call is still due
        finally:
            self._progress = self._progress.ended(call, time.time(), failed=failed, wait=wait)
            self._woken.set()

    async def _store_write(self, call: Call) -> bool:
        verdict = await self._write(partial(call_begun, spec=self._spec, call=call))
        group = verdict.pool.status.group
        return group is not None and group.pending == call.write

    async def _review(self) -> None:
        try:
            corruption = self._store.pool(self._name).corruption
            cause = corruption.cause if corruption else ""
            await self._write(
                *([announce_corruption] if cause != self._corruption_announced else [])
            )
            self._corruption_announced = cause
        except (UnavailableError, LeaseLostError):
            pass  # every listing reviews too
        finally:
            self._reviewing = False
            self._woken.set()

    async def _write(self, *decisions: Decision) -> Verdict:
        """What follows from a change goes in the same transaction."""
        return await self._store.write(
            self._name,
            *decisions,
            lambda pool, now: review(pool, now, spec=self._spec, busy=self._progress.busy),
            lambda pool, now: announce(pool, now, spec=self._spec),
            actor=ACTOR,
            fence=self._lease,
        )
