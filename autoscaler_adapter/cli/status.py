"""`status`: every pool, and what is wrong with it."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from autoscaler_adapter.cli import options
from autoscaler_adapter.cli.history import totals_json
from autoscaler_adapter.cli.options import DEFAULT_CONFIG, ConfigFile, Format, Output
from autoscaler_adapter.cli.output import (
    Part,
    console,
    show,
    show_json,
    table,
    tell,
    text,
    timestamp,
)
from autoscaler_adapter.core.model.conditions import Condition, ConditionType
from autoscaler_adapter.core.model.errors import UnavailableError
from autoscaler_adapter.core.model.machine import Machine, Phase
from autoscaler_adapter.util.duration import roughly

if TYPE_CHECKING:
    from autoscaler_adapter.status import ClusterSummary, PoolSummary

Updates = AsyncIterator["ClusterSummary | UnavailableError"]


@options.on_event_loop
async def status(
    pool: options.OnlyPool = None,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Follow changes.")] = False,
    config_file: ConfigFile = DEFAULT_CONFIG,
    output: Output = Format.TEXT,
) -> None:
    """Show the pools and their conditions, or one pool's machines."""
    from asyncio import CancelledError

    from autoscaler_adapter.cli.stored import opened
    from autoscaler_adapter.status import read_cluster, watch_cluster

    async with opened(config_file, pool) as (config, store):
        if watch:
            with suppress(CancelledError):  # Ctrl-C
                if output is Format.TEXT and console().is_terminal:
                    await _redraw(watch_cluster(config, store, pool), pool)
                else:
                    await _print_changes(watch_cluster(config, store, pool), pool, output)
        elif output is Format.JSON:
            show_json(_as_json(await read_cluster(config, store, pool)))
        else:
            show(*_as_text(await read_cluster(config, store, pool), pool))


async def _redraw(updates: Updates, only: str | None) -> None:
    from rich.console import Group
    from rich.live import Live

    with Live(console=console(), auto_refresh=False) as live:
        async for update in updates:
            if isinstance(update, UnavailableError):
                live.update(text(f"{update}; still trying", "red"), refresh=True)
            else:
                # After a full line, the echo of Ctrl-C would wrap and shift the last redraw.
                live.update(Group(*_as_text(update, only), ""), refresh=True)


async def _print_changes(updates: Updates, only: str | None, output: Format) -> None:
    shown: object = None
    async for update in updates:
        if isinstance(update, UnavailableError):
            if shown is not None:
                tell(f"warning: {update}; still trying")
            shown = None
        elif (current := _as_json(update)) != shown:
            shown = current
            if output is Format.JSON:
                show_json(current, one_line=True)
            else:
                show(*_as_text(update, only), "")


def _as_json(cluster: "ClusterSummary") -> object:
    return {
        "lastRefreshAt": timestamp(cluster.last_refresh_at),
        "leader": cluster.leader,
        "conditions": _conditions_json(cluster.conditions),
        "pools": [
            {
                "name": summary.pool.name,
                "min": summary.min,
                "max": summary.max,
                **totals_json(summary.pool.checksums),
                "converged": summary.converged,
                "conditions": _conditions_json(summary.conditions),
                "machines": [_machine_json(machine) for machine in summary.machines()],
            }
            for summary in cluster.pools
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


def _as_text(cluster: "ClusterSummary", only: str | None) -> Iterator[Part]:
    refreshed = cluster.last_refresh_at
    heard = f"{roughly(cluster.now - refreshed)} ago" if refreshed else "never"
    yield text(f"Cluster {cluster.name}, leader {cluster.leader or 'none'}, last Refresh {heard}")
    headers = ["POOL", "MIN", "MAX", "DESIRED", "RUNNING", "COMING", "FAILED", "DELETING", "STATE"]
    yield from ("", table(headers, map(_pool_row, cluster.pools)))

    found = [("(cluster)", condition) for condition in cluster.conditions]
    found += [(summary.pool.name, c) for summary in cluster.pools for c in summary.conditions]
    if found:
        rows = [(where, _coloured(c), c.message) for where, c in found]
        yield from ("", table(["WHERE", "CONDITION", "CAUSE"], rows))

    if only is not None and (machines := cluster.pools[0].machines()):
        headers = ["MACHINE", "PHASE", "FOR", "PROVIDER ID"]
        yield from ("", table(headers, (_machine_row(m, cluster.now) for m in machines)))
        if errors := [(machine.name, machine.error) for machine in machines if machine.error]:
            yield from ("", table(["MACHINE", "ERROR"], errors))


def _pool_row(summary: "PoolSummary") -> Sequence[object]:
    return (
        summary.pool.name,
        *((summary.min, summary.max) if summary.spec else ("-", "-")),
        summary.pool.checksums.desired_count,
        summary.phases[Phase.RUNNING],
        summary.phases[Phase.REQUESTED] + summary.phases[Phase.CREATING],
        summary.phases[Phase.FAILED],
        summary.phases[Phase.DELETING],
        _state(summary),
    )


def _state(summary: "PoolSummary") -> Part:
    if summary.conditions:
        return _coloured(summary.conditions[0])
    if summary.converged:
        return text("converged", "green")
    if summary.spec is None:
        return text("out of the config", "yellow")
    return text("converging" if summary.pool.offered else "not listed yet", "yellow")


def _coloured(condition: Condition) -> Part:
    return text(condition.type, "yellow" if condition.type is ConditionType.PAUSED else "red")


def _machine_row(machine: Machine, now: float) -> Sequence[object]:
    name = machine.name
    if machine.node_name != name:
        name += f" ({machine.node_name})"
    return name, machine.phase, roughly(now - machine.since), machine.provider_id or "-"
