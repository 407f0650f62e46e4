"""`status`: every pool, and what is wrong with it."""

from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from autoscaler_adapter.cli import options
from autoscaler_adapter.cli.json_output import status_json
from autoscaler_adapter.cli.options import DEFAULT_CONFIG, ConfigFile, Format, Output
from autoscaler_adapter.cli.output import (
    console,
    show,
    show_json,
    tell,
    text,
)
from autoscaler_adapter.cli.status_text import status_text
from autoscaler_adapter.core.model.errors import UnavailableError

if TYPE_CHECKING:
    from autoscaler_adapter.status import ClusterSummary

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
            show_json(status_json(await read()))
        else:
            show(*status_text(await read(), pool))


async def _redraw(updates: Updates, only: str | None) -> None:
    from rich.console import Group
    from rich.live import Live

    with Live(console=console(), auto_refresh=False) as live:
        async for update in updates:
            if isinstance(update, UnavailableError):
                live.update(text(f"{update}; still trying", "red"), refresh=True)
            else:
                # After a full line, the echo of Ctrl-C would wrap and shift the last redraw.
                live.update(Group(*status_text(update, only), ""), refresh=True)


async def _print_changes(updates: Updates, only: str | None, output: Format) -> None:
    shown: object = None
    async for update in updates:
        if isinstance(update, UnavailableError):
            if shown is not None:
                tell(f"warning: {update}; still trying")
            shown = None
        # Compare at a fixed time, so that the growing age of a call is not a change.
        elif (current := status_json(replace(update, now=0))) != shown:
            shown = current
            if output is Format.JSON:
                show_json(status_json(update), one_line=True)
            else:
                show(*status_text(update, only), "")
