"""Sending Events in the background. Nothing waits for it, and its failures raise no condition."""

import asyncio
import math
import time
from collections.abc import Iterable

from autoscaler_adapter.config import KubernetesConfig
from autoscaler_adapter.core.nodes.events import Event
from autoscaler_adapter.kube.client import KubeError, connect
from autoscaler_adapter.kube.events import create_event
from autoscaler_adapter.reconcile.event_queue import REFILL, EventQueue, Queued
from autoscaler_adapter.reconcile.waiting import wait_for
from autoscaler_adapter.store import Lease
from autoscaler_adapter.telemetry import log
from autoscaler_adapter.telemetry.metrics import EVENTS
from autoscaler_adapter.util.backoff import Backoff

_GAP = 0.1  # between two requests
_RETRY = Backoff(first=1, longest=30)


class EventSender:
    def __init__(self, cluster: str, access: KubernetesConfig, lease: Lease) -> None:
        self._cluster, self._access, self._lease = cluster, access, lease
        self._queue = EventQueue()
        self._added = asyncio.Event()
        self._unsent: Queued | None = None
        self._failures = 0

    def add(self, events: Iterable[Event]) -> None:
        for event in events:
            self._queue.add(event, time.time_ns())
            self._added.set()

    async def run(self) -> None:
        while self._lease.remaining:
            try:
                await self._send_due()
            except KubeError as error:
                self._failed(error)
                await asyncio.sleep(_RETRY.delay(self._failures))
            else:
                await wait_for(self._added, REFILL / 10 if self._queue else math.inf)

    async def _send_due(self) -> None:
        """It connects each time, since the credentials may have changed since the last Event."""
        if not self._next():
            return
        async with connect(self._access) as kube:
            while self._lease.remaining and (queued := self._next()):
                await create_event(kube, self._cluster, queued.event, queued.at_ns)
                self._done("sent")
                if self._failures:
                    log.info("Events are sent again")
                self._failures = 0
                await asyncio.sleep(_GAP)

    def _next(self) -> Queued | None:
        self._unsent = self._unsent or self._queue.take(time.monotonic())
        return self._unsent

    def _done(self, outcome: str) -> None:
        if self._unsent:
            EVENTS.labels(outcome).inc()
            EVENTS.labels("omitted").inc(self._unsent.omitted)
        self._unsent = None

    def _failed(self, error: KubeError) -> None:
        if not self._failures:
            log.warning("Events are not sent, which does not affect scaling", cause=error)
        self._failures += 1
        if error.refused and not error.stops_everything:
            self._done("refused")
