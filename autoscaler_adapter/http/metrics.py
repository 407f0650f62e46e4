"""`/metrics`. State is read from the snapshot at each scrape, so it needs no I/O."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from importlib.metadata import version

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, ProcessCollector, generate_latest

from autoscaler_adapter.config import Config
from autoscaler_adapter.core.model.errors import Code, ErrorKind
from autoscaler_adapter.core.model.health import conditions, converged
from autoscaler_adapter.core.model.machine import Phase
from autoscaler_adapter.core.model.pool import Pool
from autoscaler_adapter.core.model.replica import Replica
from autoscaler_adapter.core.model.spec import PoolSpec
from autoscaler_adapter.core.sync.plan import Verb
from autoscaler_adapter.http.families import Page
from autoscaler_adapter.http.server import Reply
from autoscaler_adapter.store import Store
from autoscaler_adapter.telemetry.timings import START_BOUNDS, Timings, driver_calls, rpcs

_CODES = (*Code.__members__, "UNAVAILABLE", "INTERNAL")


class Metrics:
    def __init__(
        self,
        config: Config,
        store: Store,
        replica: Callable[[], Replica],
        leading: Callable[[], bool],
    ) -> None:
        self._config, self._store = config, store
        self._replica, self._leading = replica, leading
        self._version = version("autoscaler-adapter")
        self._process = ProcessCollector(registry=None)
        self._starts: defaultdict[str, Timings] = defaultdict(partial(Timings, START_BOUNDS))
        self._last_seen: dict[str, Pool] = {}
        self._scraping = asyncio.Lock()
        store.on_change(self._changed)

    def configure(self, config: Config) -> None:
        for name in self._config.specs.keys() - config.specs.keys():
            self._starts.pop(name, None)
            driver_calls.pop(name, None)
        self._config = config

    async def scrape(self) -> Reply:
        """Hundreds of pools make a long page, so calls are let through all along."""
        async with self._scraping:
            config = self._config
            page = Page(config.cluster)
            self._add_replica(page)
            if self._store.loaded.is_set():
                left = (p for name, p in self._store.pools.items() if name not in config.specs)
                page.add("abandoned_machines", sum(len(pool.machines) for pool in left))
                for name, spec in config.specs.items():
                    pool = self._store.pool(name)
                    add_state(page, pool, spec, time.time())
                    self._add_work(page, pool)
                    await asyncio.sleep(0)
            text = await asyncio.to_thread(
                lambda: generate_latest(page) + generate_latest(self._process)
            )
        return Reply(HTTPStatus.OK, text, CONTENT_TYPE_PLAIN_0_0_4)

    def _add_replica(self, page: Page) -> None:
        replica = self._replica()
        page.add("build_info", 1, self._version)
        page.add("leader", self._leading())
        page.add("mongodb_up", self._store.in_touch)
        page.add("last_refresh_timestamp_seconds", replica.last_refresh_at or 0)
        if replica.certificates_end_at:
            page.add("certificate_expiry_timestamp_seconds", replica.certificates_end_at)
        for kind in sorted({condition.type for condition in replica.conditions}):
            page.add("cluster_condition", 1, kind)
        for method, timings in rpcs.items():
            page.add_histogram("rpc_duration_seconds", timings, method)
            page.add_errors("rpc_errors_total", timings, _CODES, method)

    def _add_work(self, page: Page, pool: Pool) -> None:
        starts, calls = self._starts[pool.name], driver_calls[pool.name]
        page.add_histogram("machine_start_duration_seconds", starts, pool.name)
        page.add_errors("machine_failures_total", starts, ErrorKind, pool.name)
        writes = (Verb.REMOVE, Verb.RESIZE) if pool.status.group else (Verb.CREATE, Verb.DELETE)
        for verb in ("list", *(writes if pool.status.listed else ())):
            page.add_histogram("driver_call_duration_seconds", calls[verb], pool.name, verb)
            page.add_errors("driver_errors_total", calls[verb], ErrorKind, pool.name, verb)

    def _changed(self, name: str) -> None:
        """Every replica sees each machine start or fail. Only the leader counts it."""
        before, after = self._last_seen.pop(name, None), self._store.pools.get(name)
        if after:
            self._last_seen[name] = after
        if before and after and self._leading() and name in self._config.specs:
            count_outcomes(self._starts[name], before, after)


def add_state(page: Page, pool: Pool, spec: PoolSpec, now: float) -> None:
    """It looks at no settled machine, so a pool's size costs nothing."""
    waiting = [machine for machine in pool.machines.unsettled if machine.phase is not Phase.RUNNING]
    phases = Counter(machine.phase for machine in waiting)
    phases[Phase.RUNNING] = len(pool.machines) - len(waiting)
    for phase in Phase:
        page.add("pool_machines", phases[phase], pool.name, phase)
    lowest, highest = pool.bounds(spec)
    page.add("pool_desired_machines", pool.desired_count, pool.name)
    page.add("pool_min_machines", lowest, pool.name)
    page.add("pool_max_machines", highest, pool.name)
    page.add("pool_converged", converged(pool, spec, now), pool.name)
    oldest = min((machine.since for machine in waiting), default=now)
    page.add("pool_longest_wait_seconds", max(now - oldest, 0), pool.name)
    for condition in conditions(pool, spec, now):
        page.add("pool_condition", 1, pool.name, condition.type)


def count_outcomes(starts: Timings, before: Pool, after: Pool) -> None:
    """Count the machines that we asked for and that came up, or failed, between two states."""
    for was in before.machines.unsettled:
        machine = after.machines.by_name.get(was.name)
        if machine is None or machine.phase is was.phase or machine.adopted or was.exists:
            continue
        if machine.phase is Phase.RUNNING:
            starts.observe(max(machine.since - machine.recorded_at, 0))
        elif machine.phase is Phase.FAILED and machine.error:
            starts.errors[machine.error.kind] += 1
