"""`status`: every pool, and what is wrong with it."""

from contextlib import suppress
from functools import partial
from typing import Annotated

import typer

from autoscaler_adapter.cli.options import DEFAULT_CONFIG, ConfigFile, Format, OnlyPool, Output


def status(
    pool: OnlyPool = None,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Follow changes.")] = False,
    config_file: ConfigFile = DEFAULT_CONFIG,
    output: Output = Format.TEXT,
) -> None:
    """Show the pools and their conditions, or one pool's machines."""
    from autoscaler_adapter.cli.stored import with_store
    from autoscaler_adapter.cli.views.status import show_status, watch_status

    if watch:
        with suppress(KeyboardInterrupt):
            with_store(config_file, partial(watch_status, only=pool, output=output))
    else:
        with_store(config_file, partial(show_status, only=pool, output=output))
