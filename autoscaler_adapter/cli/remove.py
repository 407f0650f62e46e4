"""`remove`: deleting machines by name."""

from functools import partial
from typing import Annotated

import typer

from autoscaler_adapter.cli.operate import operate
from autoscaler_adapter.cli.options import DEFAULT_CONFIG, ConfigFile, Format, Output, Pool
from autoscaler_adapter.core.requests import operator


def remove(
    pool: Pool,
    machines: Annotated[
        list[str], typer.Argument(metavar="MACHINE", help="Names or ids, as in `status POOL`.")
    ],
    force: Annotated[
        bool, typer.Option("--force", help="Remove running machines too. Drain them first.")
    ] = False,
    config_file: ConfigFile = DEFAULT_CONFIG,
    output: Output = Format.TEXT,
) -> None:
    """Request the deletion of machines. It does not drain them."""
    operate(config_file, pool, partial(operator.remove, names=machines, force=force), output)
