"""`doctor` asks MongoDB, every backend and Kubernetes at once, and the core judges the answers."""

import asyncio
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import uvloop

from autoscaler_adapter.config import Config, ConfigError, load
from autoscaler_adapter.core.model.conditions import Severity
from autoscaler_adapter.core.model.errors import AdapterError, ErrorKind, Fault
from autoscaler_adapter.core.model.listing import Listing
from autoscaler_adapter.core.model.pool import Pool
from autoscaler_adapter.core.model.replica import Replica
from autoscaler_adapter.doctor import pools, templates
from autoscaler_adapter.doctor.dry_run import dry_run
from autoscaler_adapter.doctor.findings import Finding, not_checked
from autoscaler_adapter.doctor.report import Report
from autoscaler_adapter.doctor.templates import RealNode
from autoscaler_adapter.drivers import DriverError
from autoscaler_adapter.drivers.runner import DriverRunner
from autoscaler_adapter.store.opening import open_store
from autoscaler_adapter.telemetry import configure_logging
from autoscaler_adapter.util.duration import format_duration

_LISTINGS_AT_ONCE = 32
_UNRESOLVED = "a ${...} in it has no value here", "run this where `serve` runs"


@dataclass(frozen=True, slots=True)
class _Stored:
    pools: Mapping[str, Pool]
    replicas: Sequence[Replica]
    leader: str | None


def check_up(config_file: Path, timeout: float) -> Report:
    configure_logging(logging.ERROR)
    return uvloop.run(_Checkup(load(config_file), timeout).run())


class _Checkup:
    def __init__(self, config: Config, timeout: float) -> None:
        self._config, self._report = config, Report()
        self._timeout = timeout
        self._too_late = f"no answer within {format_duration(timeout)}"
        self._stored: _Stored | None = None
        self._listings: dict[str, Listing | Fault] = {}
        self._nodes: Sequence[RealNode] = ()

    async def run(self) -> Report:
        deadline = asyncio.get_running_loop().time() + self._timeout
        slots = asyncio.Semaphore(_LISTINGS_AT_ONCE)
        await asyncio.gather(
            self._read_kubernetes(deadline),
            self._read_store(deadline),
            *(self._list(name, slots, deadline) for name in self._config.specs),
        )
        now = time.time()
        with self._report.checking("cluster"):
            self._report.add(self._of_cluster(now))
        self._judge_pools(now)
        return self._report

    async def _read_store(self, deadline: float) -> None:
        with self._report.checking("mongodb"):
            async with AsyncExitStack() as opened:
                try:
                    async with asyncio.timeout_at(deadline):
                        store = await opened.enter_async_context(open_store(self._config))
                        replicas, leader = await store.replicas(), await store.leader()
                    self._stored = _Stored(dict(store.pools), replicas, leader)
                except (AdapterError, TimeoutError) as error:
                    self._report.add(_of_mongo(str(error) or self._too_late))

    async def _list(self, name: str, slots: asyncio.Semaphore, deadline: float) -> None:
        with self._report.checking(f"pool/{name}"):
            backend, asked = DriverRunner(self._config, name), False
            try:
                async with asyncio.timeout_at(deadline), slots:
                    asked = asyncio.get_running_loop().time() < deadline
                    self._listings[name] = await backend.list()
            except DriverError as error:
                self._listings[name] = error.fault
            except TimeoutError:
                if asked:
                    self._listings[name] = Fault(ErrorKind.TRANSIENT, self._too_late)
                else:
                    why, hint = "the other pools took all the time", "raise --timeout"
                    self._report.add([not_checked(f"pool/{name}", "its backend", why, hint)])
            finally:
                await backend.aclose()

    async def _read_kubernetes(self, deadline: float) -> None:
        config, what = self._config, "the autoscaler's pod, rights and status, and the Nodes"
        if config.kubernetes:
            with self._report.checking("kubernetes"):
                from autoscaler_adapter.doctor.kubernetes import inspect_cluster

                self._nodes = await inspect_cluster(
                    config.kubernetes, list(config.specs), self._report, deadline
                )
        elif config.document.child("kubernetes"):
            why, hint = _UNRESOLVED
            self._report.add([not_checked("kubernetes", "the key `kubernetes`", why, hint)])
        else:
            why = "the config has no `kubernetes`"
            self._report.add([not_checked("kubernetes", what, why)])

    def _of_cluster(self, now: float) -> Iterator[Finding]:
        replicas = self._stored.replicas if self._stored else ()
        if self._stored:
            yield from pools.of_replicas(replicas, self._stored.leader, now)
        # A live replica knows best what it serves. Without one, the files may be why.
        if not any(replica.alive_until > now for replica in replicas):
            yield from _of_tls_files(self._config, now)

    def _judge_pools(self, now: float) -> None:
        specs, report = self._config.specs, self._report
        # With MongoDB away, a listing taken into an empty pool still tells whose Nodes are whose.
        stored = {name: Pool(name) for name in specs}
        stored |= self._stored.pools if self._stored else {}
        owners = {
            provider_id: name
            for name in specs
            for provider_id in stored[name].machines.by_provider_id
        }

        def owner(provider_id: str, *, asking: str) -> str | None:
            holder = owners.setdefault(provider_id, asking)
            return None if holder == asking else holder

        by_name = {node.name: node for node in self._nodes}
        by_id = {node.provider_id: node for node in self._nodes}
        for name, pool in stored.items():
            with report.checking(f"pool/{name}"):
                spec, listing, fresh = specs.get(name), self._listings.get(name), pool
                if listing:
                    report.add(pools.of_listing(pool, listing))
                if spec and isinstance(listing, Listing):
                    ahead = dry_run(pool, spec, listing, partial(owner, asking=name), now)
                    fresh = ahead.pool
                    if self._stored:
                        report.next_steps[name] = ahead.steps
                found = list(pools.of_pool(pool, fresh, spec, now))
                report.add(found)
                if spec:
                    report.add(templates.of_template(fresh, spec, by_id))
                    if all(finding.check != "ProviderIDMismatch" for finding in found):
                        report.add(templates.of_provider_ids(fresh, by_name))


def _of_mongo(error: str) -> Iterator[Finding]:
    cause, ended, hint = error.partition(". ")
    if not ended or "; " in hint:
        cause, hint = pools.cause_and_cure(error, "check that it runs, and mongo.uri")
    yield Finding("MongoUnavailable", Severity.PROBLEM, "mongodb", cause, hint)
    what = "the replicas, the pools' records, and what `serve` would do next"
    yield not_checked("mongodb", what, "they need MongoDB")


def _of_tls_files(config: Config, now: float) -> Iterator[Finding]:
    if config.grpc.tls:
        from autoscaler_adapter.rpc.tls import read_certificates

        try:
            end_at = read_certificates(config, config.grpc.tls).end_at
        except ConfigError as error:
            for problem in error.problems:
                cause, hint = pools.cause_and_cure(problem.message)
                yield Finding("CertificateInvalid", Severity.PROBLEM, "grpc.tls", cause, hint)
        else:
            yield from pools.of_certificates("grpc.tls", end_at, now)
    elif (grpc := config.document.child("grpc")) and grpc.child("tls"):
        yield not_checked("grpc.tls", "the key `grpc`", *_UNRESOLVED)
