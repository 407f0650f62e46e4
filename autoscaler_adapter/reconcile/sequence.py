"""The reconcile sequence of one pool: list, store what is listed, call the driver, store that.

It awaits nothing but its store and its driver. So the pool worker, the conformance suite, the dry
run and the state machine in the tests all run this code, each with a store of its own.
"""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import replace
from functools import partial
from typing import Protocol

from autoscaler_adapter.core.model.errors import UnavailableError
from autoscaler_adapter.core.model.history import Verdict
from autoscaler_adapter.core.model.limits import MACHINES_PER_WRITE
from autoscaler_adapter.core.model.listing import Listing
from autoscaler_adapter.core.model.pool import Decision, Pool
from autoscaler_adapter.core.model.spec import PoolSpec
from autoscaler_adapter.core.sync.observe import Owner, listing_failed, observe
from autoscaler_adapter.core.sync.plan import Call, Progress, call_begun, call_ended, due_calls
from autoscaler_adapter.core.sync.review import announce, announce_corruption, review
from autoscaler_adapter.drivers import DriverError
from autoscaler_adapter.store import LeaseLostError

_NOT_STORED = (UnavailableError, LeaseLostError)


class PoolStore(Protocol):
    @property
    def pool(self) -> Pool: ...

    async def write(self, *decisions: Decision) -> Verdict: ...

    def owners(self) -> AbstractAsyncContextManager[Owner]:
        """Who else holds a providerID, for as long as one listing is being stored."""

    def require_lease(self) -> None: ...


class ReconcileSequence:
    def __init__(
        self, spec: PoolSpec, interval: float, store: PoolStore, clock: Callable[[], float]
    ) -> None:
        self.spec, self.interval = spec, interval
        self.progress = Progress()
        self._store, self._clock = store, clock
        self._stamps = store.pool.stamps
        self._resets = 0
        self._corruption_announced = ""

    def distrust_listings(self) -> None:
        """Make no call on the strength of a listing that has begun by now."""
        self.progress = replace(self.progress, listing=None)
        self._resets += 1

    def pool(self) -> Pool:
        pool, last_seen = self._store.pool, self._stamps[:1]
        if last_seen and last_seen[0] not in pool.stamps:
            # The database was dropped or restored, so no listing has checked these records.
            self.progress = replace(self.progress, listing=None)
        self._stamps = pool.stamps
        return pool

    def due_calls(self, slots: int) -> list[Call]:
        return due_calls(self.pool(), self.spec, self.progress, self._clock(), slots)

    def start_calls(self, slots: int) -> list[Call]:
        """The calls that are due. Each counts as in flight until `call` has made it."""
        calls = self.due_calls(slots)
        self.progress = self.progress.begun(calls)
        return calls

    async def list(self, ask_driver: Callable[[], Awaitable[Listing]]) -> None:
        resets = self._resets
        try:
            listing = await ask_driver()
        except DriverError as error:
            self._not_listed(error.retry_after)
            with suppress(*_NOT_STORED):
                await self._write(partial(listing_failed, fault=error.fault))
            return
        await self.observe(listing)
        if resets != self._resets:
            self.distrust_listings()

    async def observe(self, listing: Listing) -> None:
        try:
            async with self._store.owners() as owner:
                # Two pools come to hold one id only by a start, a reload or a restore.
                recheck = self.progress.listing is None
                decision = partial(
                    observe, spec=self.spec, listing=listing, owner=owner, recheck=recheck
                )
                while steps := (await self._write(decision)).steps:
                    if len(steps[0].entry.machines) < MACHINES_PER_WRITE:
                        break
        except _NOT_STORED:
            self._not_listed()
        else:
            pool = self.pool()
            self.progress = self.progress.listed(listing, pool, self._clock())

    async def call(self, send: Callable[[Call], Awaitable[None]], call: Call) -> None:
        failed, wait = True, 0.0
        try:
            if call.write:
                verdict = await self._write(partial(call_begun, spec=self.spec, call=call))
                if not (group := verdict.pool.status.group) or group.pending != call.write:
                    return
            self._store.require_lease()
            fault = None
            try:
                await send(call)
            except DriverError as error:
                fault, wait = error.fault, error.retry_after
            await self._write(partial(call_ended, spec=self.spec, call=call, fault=fault))
            failed = fault is not None
        except _NOT_STORED:
            pass  # the outcome is not stored, so the call is still due
        finally:
            self.progress = self.progress.ended(call, self._clock(), failed=failed, wait=wait)

    async def review(self) -> None:
        """Do what time or the config calls for. If it is not stored, the next listing does it."""
        corruption = self._store.pool.corruption
        cause = corruption.cause if corruption else ""
        with suppress(*_NOT_STORED):
            await self._write(*[announce_corruption] if cause != self._corruption_announced else [])
            self._corruption_announced = cause

    def _not_listed(self, wait: float = 0.0) -> None:
        self.progress = self.progress.not_listed(self._clock(), self.interval, wait)

    async def _write(self, *decisions: Decision) -> Verdict:
        """What follows from a change goes in the same transaction."""
        return await self._store.write(
            *decisions,
            lambda pool, now: review(pool, now, spec=self.spec, busy=self.progress.busy),
            lambda pool, now: announce(pool, now, spec=self.spec),
        )
