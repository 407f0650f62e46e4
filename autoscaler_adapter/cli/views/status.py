"""The cluster's status, as JSON and as tables."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass

from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from autoscaler_adapter.cli.options import Format
from autoscaler_adapter.cli.output import (
    age,
    console,
    show,
    show_json,
    table,
    tell,
    text,
    timestamp,
)
from autoscaler_adapter.cli.stored import pool_names, require_pool
from autoscaler_adapter.config import Config
from autoscaler_adapter.core.model.conditions import Condition
from autoscaler_adapter.core.model.errors import UnavailableError
from autoscaler_adapter.core.model.health import conditions, converged
from autoscaler_adapter.core.model.machine import Machine, Phase
from autoscaler_adapter.core.model.pool import Pool
from autoscaler_adapter.core.model.replica import cluster_conditions, last_refresh_at
from autoscaler_adapter.core.model.spec import PoolSpec
from autoscaler_adapter.store import Store

_WATCH_INTERVAL = 1.0


@dataclass(frozen=True, slots=True)
class _PoolStatus:
    pool: Pool
    min: int | None  # both None for a pool that is out of the config
    max: int | None
    converged: bool
    conditions: Sequence[Condition]

    @classmethod
    def of(cls, pool: Pool, spec: PoolSpec | None, now: float) -> "_PoolStatus":
        lowest, highest = pool.bounds(spec) if spec else (None, None)
        return cls(pool, lowest, highest, converged(pool, spec, now), conditions(pool, spec, now))

    @property
    def machines(self) -> list[Machine]:
        return sorted(self.pool.machines, key=lambda machine: (machine.recorded_at, machine.name))


@dataclass(frozen=True, slots=True)
class _Status:
    now: float
    cluster: str
    leader: str | None
    last_refresh_at: float | None
    conditions: Sequence[Condition]
    pools: Sequence[_PoolStatus]


async def show_status(config: Config, store: Store, *, only: str | None, output: Format) -> None:
    if only is not None:
        require_pool(config, store, only)
    status = await _read(config, store, only)
    if output is Format.JSON:
        show_json(_as_json(status))
    else:
        show(*_as_tables(status, only))


async def watch_status(config: Config, store: Store, *, only: str | None, output: Format) -> None:
    """Redraw a terminal in place; anywhere else, print the status again when it has changed."""
    if only is not None:
        require_pool(config, store, only)
    screen = console()
    if output is Format.TEXT and screen.is_terminal:
        with Live(console=screen, auto_refresh=False) as live:
            async for status in _each_second(config, store, only):
                if isinstance(status, UnavailableError):
                    live.update(text(f"{status}; still trying", "red"), refresh=True)
                else:
                    # After a full line, the echo of Ctrl-C would wrap and shift the last redraw.
                    live.update(Group(*_as_tables(status, only), ""), refresh=True)
        return

    shown: object = None
    async for status in _each_second(config, store, only):
        if isinstance(status, UnavailableError):
            if shown is not None:
                tell(f"warning: {status}; still trying")
            shown = None
        elif (current := _as_json(status)) != shown:
            shown = current
            if output is Format.JSON:
                show_json(current, one_line=True)
            else:
                show(*_as_tables(status, only), "")


async def _each_second(
    config: Config, store: Store, only: str | None
) -> AsyncIterator[_Status | UnavailableError]:
    while True:
        try:
            await store.refresh()
            yield await _read(config, store, only)
        except UnavailableError as error:
            yield error
        await asyncio.sleep(_WATCH_INTERVAL)


async def _read(config: Config, store: Store, only: str | None) -> _Status:
    replicas, leader, now = await store.replicas(), await store.leader(), time.time()
    names = pool_names(config, store) if only is None else [only]
    return _Status(
        now,
        config.cluster,
        leader,
        last_refresh_at(replicas),
        cluster_conditions(replicas, leader, now),
        [_PoolStatus.of(store.pool(name), config.specs.get(name), now) for name in names],
    )


def _as_json(status: _Status) -> object:
    return {
        "lastRefreshAt": timestamp(status.last_refresh_at),
        "leader": status.leader,
        "conditions": _conditions_json(status.conditions),
        "pools": [
            {
                "name": entry.pool.name,
                "min": entry.min,
                "max": entry.max,
                "desiredCount": entry.pool.checksums.desired_count,
                "dsChecksum": entry.pool.checksums.ds_checksum,
                "csChecksum": entry.pool.checksums.cs_checksum,
                "converged": entry.converged,
                "conditions": _conditions_json(entry.conditions),
                "machines": [_machine_json(machine) for machine in entry.machines],
            }
            for entry in status.pools
        ],
    }


def _conditions_json(found: Sequence[Condition]) -> object:
    return [{"type": condition.type, "message": condition.message} for condition in found]


def _machine_json(machine: Machine) -> object:
    return {
        "name": machine.name,
        "providerID": machine.provider_id or None,
        "phase": machine.phase,
        "since": timestamp(machine.since),
        "error": machine.error and str(machine.error),
    }


def _as_tables(status: _Status, only: str | None) -> Iterator[RenderableType]:
    refreshed = status.last_refresh_at
    heard = f"{age(refreshed, status.now)} ago" if refreshed else "never"
    yield text(f"Cluster {status.cluster}, leader {status.leader or 'none'}, last Refresh {heard}")
    yield ""
    headers = ["POOL", "MIN", "MAX", "DESIRED", "RUNNING", "COMING", "FAILED", "DELETING", "STATE"]
    yield table(headers, map(_pool_row, status.pools))

    found = [("(cluster)", condition) for condition in status.conditions]
    found += [(entry.pool.name, c) for entry in status.pools for c in entry.conditions]
    if found:
        rows = [(where, text(c.type, _colour(c)), c.message) for where, c in found]
        yield from ("", table(["WHERE", "CONDITION", "CAUSE"], rows))

    if only is not None and (machines := status.pools[0].machines):
        headers = ["MACHINE", "PHASE", "FOR", "PROVIDER ID"]
        yield from ("", table(headers, (_machine_row(m, status.now) for m in machines)))
        if errors := [(machine.name, machine.error) for machine in machines if machine.error]:
            yield from ("", table(["MACHINE", "ERROR"], errors))


def _pool_row(entry: _PoolStatus) -> Sequence[object]:
    phases = Counter(machine.phase for machine in entry.pool.machines)
    return (
        entry.pool.name,
        "-" if entry.min is None else entry.min,
        "-" if entry.max is None else entry.max,
        entry.pool.checksums.desired_count,
        phases[Phase.RUNNING],
        phases[Phase.REQUESTED] + phases[Phase.CREATING],
        phases[Phase.FAILED],
        phases[Phase.DELETING],
        _state(entry),
    )


def _state(entry: _PoolStatus) -> Text:
    if entry.conditions:
        return text(entry.conditions[0].type, _colour(entry.conditions[0]))
    if entry.converged:
        return text("converged", "green")
    if entry.max is None:
        return text("out of the config", "yellow")
    return text("converging" if entry.pool.offered else "not listed yet", "yellow")


def _colour(condition: Condition) -> str:
    return "yellow" if condition.type == "Paused" else "red"


def _machine_row(machine: Machine, now: float) -> Sequence[object]:
    name = machine.name
    if machine.node_name != name:
        name += f" ({machine.node_name})"
    return name, machine.phase, age(machine.since, now), machine.provider_id or "-"
