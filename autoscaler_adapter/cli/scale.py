"""`scale`: setting a pool's size by hand."""

import re
from functools import partial
from typing import Annotated

import typer

from autoscaler_adapter.cli.operate import operate
from autoscaler_adapter.cli.options import DEFAULT_CONFIG, ConfigFile, Format, Output, Pool
from autoscaler_adapter.core.requests import operator


def _size(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise typer.BadParameter(f"{text!r} is not a size; give the number of machines to end with")
    return int(text)


def scale(
    pool: Pool,
    size: Annotated[
        int, typer.Argument(metavar="N", parser=_size, help="How many machines it should have.")
    ],
    config_file: ConfigFile = DEFAULT_CONFIG,
    output: Output = Format.TEXT,
) -> None:
    """Add machines, or cancel ones that do not exist yet.

    It never removes a machine that exists: `remove` does that, by name.
    """
    operate(config_file, pool, partial(operator.scale, size=size), output)
