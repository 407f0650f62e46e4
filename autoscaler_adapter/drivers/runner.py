"""A pool's driver as the program uses it: rebuilt on a change, timed and sanitized."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any, cast

from autoscaler_adapter.config import Config
from autoscaler_adapter.core.model.errors import AdapterError, ErrorKind, Fault
from autoscaler_adapter.core.model.limits import MAX_NAME_BYTES
from autoscaler_adapter.core.model.listing import Listed, Listing, flaw
from autoscaler_adapter.core.sync.plan import Call, Verb
from autoscaler_adapter.drivers.contract import (
    CreateRequest,
    Driver,
    DriverError,
    GroupDriver,
    MachineDriver,
    PoolContext,
    takes_requests,
)
from autoscaler_adapter.drivers.registry import driver_class
from autoscaler_adapter.telemetry import log, redact
from autoscaler_adapter.telemetry.metrics import DRIVER_DURATION, DRIVER_ERRORS
from autoscaler_adapter.util.duration import format_duration
from autoscaler_adapter.util.text import clip

_LONGEST_RETRY_AFTER = 3600.0
_MAX_STATE_BYTES = 64


class DriverRunner:
    """Every call raises only `DriverError`, with a redacted message of bounded length."""

    def __init__(self, config: Config, pool: str, *, listed_as: str | None = None) -> None:
        """`listed_as` is the pool's name at the backend, where that is not its own."""
        self._pool = pool
        self._listed_as = listed_as or pool
        self._drivers: list[Driver[Any]] = []  # the last is current; the others may have calls
        self._built_from: object = None
        self._in_flight = 0
        self.configure(config)

    def configure(self, config: Config) -> None:
        pool = config.pools[self._pool]
        self._section = pool.driver
        self._context = PoolContext(
            cluster=config.cluster,
            pool=self._listed_as,
            node=pool.node.model_dump(mode="json", by_alias=True, exclude_none=True),
            config_dir=config.path.parent,
            data_dir=config.data_dir,
        )

    @property
    def concurrency(self) -> int:
        return self._drivers[-1].concurrency if self._drivers else 0

    async def list(self) -> Listing:
        begun_at = time.time()
        async with self._call("list") as driver:
            if isinstance(driver, GroupDriver):
                group = await driver.list_group()
                group = replace(
                    group,
                    members=[_sanitize_machine(member) for member in group.members],
                    launch_failure=group.launch_failure and _sanitize(group.launch_failure),
                    problem=clip(redact(group.problem)),
                    warnings=[clip(redact(warning)) for warning in group.warnings],
                )
                listing = Listing(begun_at, group.members, group)
            else:
                machines = await cast(MachineDriver[Any], driver).list_machines()
                listing = Listing(begun_at, [_sanitize_machine(machine) for machine in machines])
            if problem := flaw(listing):
                raise DriverError(ErrorKind.INVALID, f"the listing cannot be used: {problem}")
            return listing

    async def send(self, call: Call) -> None:
        async with self._call(call.verb) as driver:
            match driver, call.verb:
                case MachineDriver(), Verb.CREATE if takes_requests(driver):
                    await driver.create_from(CreateRequest(name=call.name))
                case MachineDriver(), Verb.CREATE:
                    await driver.create(call.name)
                case MachineDriver(), Verb.DELETE:
                    await driver.delete(call.name, call.provider_id)
                case GroupDriver(), Verb.REMOVE:
                    await driver.remove(call.members)
                case GroupDriver(), Verb.RESIZE if call.write:
                    await driver.resize(call.write.size)
                case _:
                    raise DriverError(ErrorKind.BUSY, "the pool's driver has just been changed")

    async def aclose(self) -> None:
        await self._close_drivers(keep=0)

    @asynccontextmanager
    async def _call(self, verb: str) -> AsyncIterator[Driver[Any]]:
        self._in_flight += 1
        begun_at = time.monotonic()
        try:
            driver = self._current_driver()
            seconds = driver.list_timeout if verb == "list" else driver.timeout
            try:
                async with asyncio.timeout(seconds) as limit:
                    yield driver
            except TimeoutError:
                if not limit.expired():
                    raise
                message = f"{verb} did not finish within {format_duration(seconds)}"
                raise DriverError(ErrorKind.TRANSIENT, message) from None
        except Exception as error:
            typed = _typed(error)
            DRIVER_ERRORS.labels(self._pool, verb, typed.fault.kind).inc()
            raise typed from None
        finally:
            DRIVER_DURATION.labels(self._pool, verb).observe(time.monotonic() - begun_at)
            self._in_flight -= 1
            if not self._in_flight:
                await self._close_drivers(keep=1)

    def _current_driver(self) -> Driver[Any]:
        """Settings are read at each use, so a reloaded config or a rotated secret takes effect."""
        kind = driver_class(self._section.type)
        settings = self._section.settings(kind.settings_model)
        if self._built_from != (kind, settings, self._context):
            self._drivers.append(kind.build(settings, self._context))
            self._built_from = (kind, settings, self._context)
        return self._drivers[-1]

    async def _close_drivers(self, keep: int) -> None:
        count = max(0, len(self._drivers) - keep)
        retired, self._drivers = self._drivers[:count], self._drivers[count:]
        for driver in retired:
            try:
                async with asyncio.timeout(driver.list_timeout):
                    await driver.close()
            except Exception as error:
                log.warning("a driver did not close", pool=self._pool, cause=repr(error))


def _typed(error: Exception) -> DriverError:
    wait = 0.0
    if isinstance(error, DriverError):
        fault = error.fault
        if math.isfinite(error.retry_after):
            wait = min(max(error.retry_after, 0.0), _LONGEST_RETRY_AFTER)
    elif isinstance(error, AdapterError):
        fault = Fault(ErrorKind.INVALID, str(error))
    else:
        fault = Fault(ErrorKind.TRANSIENT, f"{type(error).__name__}: {error}")
    return DriverError(fault.kind, _sanitize(fault).message, retry_after=wait)


def _sanitize(fault: Fault) -> Fault:
    return Fault(fault.kind, clip(redact(fault.message).strip()))


def _sanitize_machine(machine: Listed) -> Listed:
    if len(machine.name.encode()) > MAX_NAME_BYTES:
        # The refusal quotes the start of such a name, and a secret that is cut cannot be redacted.
        return replace(machine, name=redact(machine.name).ljust(MAX_NAME_BYTES + 1, "."))
    if not (machine.error or machine.backend_state):
        return machine
    return replace(
        machine,
        error=machine.error and _sanitize(machine.error),
        backend_state=clip(redact(machine.backend_state), _MAX_STATE_BYTES),
    )
