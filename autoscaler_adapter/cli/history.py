"""`history`: who changed what, when and why."""

import time
from functools import partial
from typing import Annotated

import typer

from autoscaler_adapter.cli.options import (
    DEFAULT_CONFIG,
    ConfigFile,
    Format,
    OnlyPool,
    Output,
    seconds,
)
from autoscaler_adapter.util.text import clip


def history(
    pool: OnlyPool = None,
    machine: Annotated[
        str | None,
        typer.Option(metavar="NAME-OR-ID", help="Follow one machine, by any of its names or ids."),
    ] = None,
    since: Annotated[
        float | None,
        typer.Option(metavar="DURATION", parser=seconds, help="Go back this far, such as 2d."),
    ] = None,
    config_file: ConfigFile = DEFAULT_CONFIG,
    output: Output = Format.TEXT,
) -> None:
    """Show who changed what, when and why."""
    from autoscaler_adapter.cli.stored import with_store
    from autoscaler_adapter.cli.views.history import show_history

    # An argument may hold bytes that are not UTF-8, and a query cannot.
    pool, machine = pool and clip(pool), machine and clip(machine)
    start = None if since is None else time.time() - since
    with_store(
        config_file, partial(show_history, pool=pool, machine=machine, since=start, output=output)
    )
