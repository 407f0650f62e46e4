"""`test-driver`: proof of a script or an account, before the autoscaler depends on it."""

from typing import Annotated

import typer

from autoscaler_adapter.cli.options import DEFAULT_CONFIG, FAILED, ConfigFile, Format, Output, Pool


def try_driver(
    pool: Pool,
    create: Annotated[
        bool, typer.Option("--create", help="Also create one real machine, and delete it.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    config_file: ConfigFile = DEFAULT_CONFIG,
    output: Output = Format.TEXT,
) -> None:
    """List a pool through its driver, and check the answer."""
    from autoscaler_adapter.cli.views.smoke_test import run_smoke_test

    if not run_smoke_test(config_file, pool, create=create, confirmed=yes, output=output):
        raise typer.Exit(FAILED)
