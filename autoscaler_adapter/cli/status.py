"""`status`: every pool, and what is wrong with it."""

from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from autoscaler_adapter.cli import options
from autoscaler_adapter.cli.history import totals_json
from autoscaler_adapter.cli.options import DEFAULT_CONFIG, ConfigFile, Format, Output
from autoscaler_adapter.cli.output import (
    Part,
    console,
    plain,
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
from autoscaler_adapter.core.model.pool import Pool
from autoscaler_adapter.core.model.replacement import Replacement, Trigger
from autoscaler_adapter.core.model.replica import RunningCall
from autoscaler_adapter.core.model.spec import PoolSpec
from autoscaler_adapter.core.requests.progress import describe_step
from autoscaler_adapter.util.duration import roughly
from autoscaler_adapter.util.text import some

if TYPE_CHECKING:
    from autoscaler_adapter.core.model.template import Sourced, Value
    from autoscaler_adapter.status import ClusterSummary, PoolSummary

Updates = AsyncIterator["ClusterSummary | UnavailableError"]


@options.on_event_loop
async def status(
    pool: options.OnlyPool = None,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Follow changes.")] = False,
    config_file: ConfigFile = DEFAULT_CONFIG,
    output: Output = Format.TEXT,
) -> None:
    """Show the pools and their conditions, or one pool's machines and template."""
    from asyncio import CancelledError

    from autoscaler_adapter.cli.stored import load_leniently, opened
    from autoscaler_adapter.status import read_cluster, watch_cluster

    config, invalid = load_leniently(config_file)
    async with opened(config, pool) as store:
        read = partial(read_cluster, config, store, pool, invalid)
        if watch:
            with suppress(CancelledError):  # Ctrl-C
                if output is Format.TEXT and console().is_terminal:
                    await _redraw(watch_cluster(store, read), pool)
                else:
                    await _print_changes(watch_cluster(store, read), pool, output)
        elif output is Format.JSON:
            show_json(as_json(await read()))
        else:
            show(*as_text(await read(), pool))


async def _redraw(updates: Updates, only: str | None) -> None:
    from rich.console import Group
    from rich.live import Live

    with Live(console=console(), auto_refresh=False) as live:
        async for update in updates:
            if isinstance(update, UnavailableError):
                live.update(text(f"{update}; still trying", "red"), refresh=True)
            else:
                # After a full line, the echo of Ctrl-C would wrap and shift the last redraw.
                live.update(Group(*as_text(update, only), ""), refresh=True)


async def _print_changes(updates: Updates, only: str | None, output: Format) -> None:
    shown: object = None
    async for update in updates:
        if isinstance(update, UnavailableError):
            if shown is not None:
                tell(f"warning: {update}; still trying")
            shown = None
        # With the clock held still, a call that only grows older is no change.
        elif (current := as_json(replace(update, now=0))) != shown:
            shown = current
            if output is Format.JSON:
                show_json(as_json(update), one_line=True)
            else:
                show(*as_text(update, only), "")


def as_json(cluster: "ClusterSummary") -> object:
    return {
        "lastRefreshAt": timestamp(cluster.last_refresh_at),
        "leader": cluster.leader,
        "conditions": _conditions_json(cluster.conditions),
        "calls": calls_json(cluster.calls, cluster.now),
        "pools": [
            {
                "name": summary.pool.name,
                "min": summary.min,
                "max": summary.max,
                **dict(zip(("minSource", "maxSource"), summary.sources, strict=True)),
                **totals_json(summary.pool.checksums),
                "converged": summary.converged,
                "conditions": _conditions_json(summary.conditions),
                **dict(
                    zip(("pricePerHour", "priceSource"), summary.price or (None, None), strict=True)
                ),
                "costPerHour": summary.cost,
                "template": _template_json(summary.template),
                "surge": summary.pool.surge(),
                "replacements": [*map(_replacement_json, summary.pool.status.replacing.active)],
                "machines": [_machine_json(machine, summary) for machine in summary.machines()],
            }
            for summary in cluster.pools
        ],
    }


def calls_json(calls: Sequence[RunningCall], now: float) -> object:
    return [
        {
            "pool": call.pool,
            "verb": call.verb,
            "machine": call.machine or None,
            "startedAt": timestamp(call.started_at),
            "ageSeconds": round(max(now - call.started_at, 0), 1),
        }
        for call in calls
    ]


def calls_table(calls: Sequence[RunningCall], now: float) -> Part:
    rows = ((c.pool, c.verb, c.machine or "-", roughly(now - c.started_at)) for c in calls)
    return table(["POOL", "RUNNING CALL", "MACHINE", "FOR"], rows)


def _conditions_json(found: Sequence[Condition]) -> object:
    return [{"type": condition.type, "message": condition.message} for condition in found]


def _template_json(template: "Sourced | None") -> object:
    def values(by_key: Mapping[str, "Value"]) -> object:
        return {key: {"value": value.text, "source": value.origin} for key, value in by_key.items()}

    return template and {
        "capacity": values(template.capacity),
        "allocatable": values(template.allocatable),
        "labels": values(template.labels),
        "taints": [
            {"key": taint.key, "value": taint.value, "effect": taint.effect, "source": origin}
            for taint, origin in template.taints.items()
        ],
    }


def _replacement_json(replacement: Replacement) -> object:
    return {
        "machine": replacement.machine or None,
        "successor": replacement.successor or None,
        "trigger": replacement.trigger,
        "step": replacement.step,
        "since": timestamp(replacement.since),
        "podsLeft": replacement.pods_left,
        "blocked": replacement.blocked or None,
    }


def _machine_json(machine: Machine, summary: "PoolSummary") -> object:
    return {
        "name": machine.name,
        "providerID": machine.provider_id or None,
        "phase": machine.phase,
        "since": timestamp(machine.since),
        "error": machine.error and str(machine.error),
        "outdated": summary.pool.outdated(machine, summary.spec),
        "replaceRequested": machine.replace_requested,
    }


def as_text(cluster: "ClusterSummary", only: str | None) -> Iterator[Part]:
    refreshed = cluster.last_refresh_at
    heard = f"{roughly(cluster.now - refreshed)} ago" if refreshed else "never"
    yield plain(f"Cluster {cluster.name}, leader {cluster.leader or 'none'}, last Refresh {heard}")
    yield from ("", _pools_table(cluster))

    found = [("(cluster)", condition) for condition in cluster.conditions]
    found += [(summary.pool.name, c) for summary in cluster.pools for c in summary.conditions]
    if found:
        rows = [(where, _coloured(c), text(c.message)) for where, c in found]
        yield from ("", table(["WHERE", "CONDITION", "CAUSE"], rows))

    if replacing := [row for pool in cluster.pools for row in _replacement_rows(pool, cluster.now)]:
        yield from ("", table(["POOL", "TRIGGER", "FOR", "REPLACEMENT"], replacing))

    if cluster.calls:
        yield from ("", calls_table(cluster.calls, cluster.now))

    if only is not None and (template := cluster.pools[0].template):
        yield from (
            "",
            table(["TEMPLATE", "VALUE", "SOURCE"], _template_rows(template, cluster.pools[0])),
        )

    if only is not None and (machines := cluster.pools[0].machines()):
        [summary] = cluster.pools
        yield from ("", machines_table(summary.pool, summary.spec, machines, cluster.now))
        if errors := [(m.name, text(m.error)) for m in machines if m.error]:
            yield from ("", table(["MACHINE", "ERROR"], errors))


def _pools_table(cluster: "ClusterSummary") -> Part:
    priced = any(summary.price for summary in cluster.pools)
    headers = ["POOL", "MIN", "MAX", "DESIRED", "RUNNING", "COMING", "FAILED", "DELETING"]
    dated = any(summary.outdated for summary in cluster.pools)
    rows = (
        (
            *_sizes(pool),
            *[pool.outdated] * dated,
            *[_money(pool.cost)] * priced,
            _state(pool, cluster.config_valid),
        )
        for pool in cluster.pools
    )
    return table([*headers, *["OUTDATED"] * dated, *["COST/H"] * priced, "STATE"], rows)


def _replacement_rows(summary: "PoolSummary", now: float) -> Iterator[Sequence[object]]:
    pool, status = summary.pool, summary.pool.status.replacing
    for r in status.active:
        yield pool.name, r.trigger, roughly(now - r.since), describe_step(r)
    requested = (m.name for m in summary.machines() if m.replace_requested and m.wanted)
    if queued := [name for name in requested if not status.of(name)]:
        yield pool.name, Trigger.REQUESTED, "-", f"not begun: {some(queued)}"


def _template_rows(template: "Sourced", summary: "PoolSummary") -> Iterator[Sequence[object]]:
    for name, capacity in sorted(
        template.capacity.items(), key=lambda item: ("/" in item[0], item[0])
    ):
        yield name, capacity.text, capacity.origin
        if (left := template.allocatable[name]) != capacity:
            yield "  allocatable", left.text, left.origin
    for key, label in sorted(template.labels.items()):
        yield "label", text(f"{key}={label.text}"), label.origin
    for taint, origin in template.taints.items():
        yield "taint", text(taint), origin
    if summary.price:
        yield "price per hour", _money(summary.price[0]), summary.price[1]


def _money(amount: float | None) -> str:
    """With two decimals, or up to four where a small machine's price needs them."""
    return "-" if amount is None else f"{amount:.4f}".removesuffix("0").removesuffix("0")


def _sizes(summary: "PoolSummary") -> Sequence[object]:
    return (
        summary.pool.name,
        *map(_bound, (summary.min, summary.max), summary.sources),
        summary.pool.checksums.desired_count,
        summary.phases[Phase.RUNNING],
        summary.phases[Phase.REQUESTED] + summary.phases[Phase.CREATING],
        summary.phases[Phase.FAILED],
        summary.phases[Phase.DELETING],
    )


def _bound(size: int | None, source: str | None) -> str:
    return "-" if size is None else str(size) if source == "config" else f"{size} ({source})"


def _state(summary: "PoolSummary", config_valid: bool) -> Part:
    if summary.conditions:
        return _coloured(summary.conditions[0])
    if summary.converged:
        return plain("converged", "green")
    if summary.spec is None:
        return plain("out of the config" if config_valid else "unknown", "yellow")
    if not summary.pool.offered:
        return plain("not listed yet", "yellow")
    if summary.replacing:
        return plain("replacing", "yellow")
    return plain("converging" if summary.template else "not described yet", "yellow")


def _coloured(condition: Condition) -> Part:
    return plain(condition.type, "yellow" if condition.type is ConditionType.PAUSED else "red")


def machines_table(
    pool: Pool, spec: PoolSpec | None, machines: Sequence[Machine], now: float
) -> Part:
    def row(machine: Machine) -> Sequence[object]:
        name = machine.name
        if (node := machine.joined_as or machine.node_name) != name:
            name += f" ({node})"
        outdated = plain("yes", "yellow") if pool.outdated(machine, spec) else "no"
        age = roughly(now - machine.since)
        return name, machine.phase, age, outdated, machine.provider_id or "-"

    return table(["MACHINE", "PHASE", "FOR", "OUTDATED", "PROVIDER ID"], map(row, machines))
