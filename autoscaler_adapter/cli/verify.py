"""`verify`: the stored state against its checksums."""

from functools import partial
from typing import Annotated

import typer

from autoscaler_adapter.cli.options import DEFAULT_CONFIG, FAILED, ConfigFile, Format, Output


def verify(
    repair: Annotated[
        bool, typer.Option("--repair", help="Rebuild each damaged pool from its backend's listing.")
    ] = False,
    config_file: ConfigFile = DEFAULT_CONFIG,
    output: Output = Format.TEXT,
) -> None:
    """Recompute every checksum from the stored machines."""
    from autoscaler_adapter.cli.stored import with_store
    from autoscaler_adapter.cli.views.verify import verify_pools

    if not with_store(config_file, partial(verify_pools, repair=repair, output=output)):
        raise typer.Exit(FAILED)
