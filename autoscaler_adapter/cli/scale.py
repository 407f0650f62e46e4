"""`scale`: setting a pool's size by hand."""

import re
from functools import partial
from typing import Annotated

import typer

from autoscaler_adapter.cli.operate import operate
from autoscaler_adapter.cli.options import DEFAULT_CONFIG, ConfigFile, Format, Output, Pool
from autoscaler_adapter.cli.wait import Goal, Timeout, Wait, require_wait
from autoscaler_adapter.core.requests import operator, progress


def _size(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise typer.BadParameter(f"{text!r} is not a size; give the number of machines to end with")
    return int(text)


def scale(
    pool: Pool,
    size: Annotated[
        int, typer.Argument(metavar="N", parser=_size, help="How many machines it should have.")
    ],
    wait: Wait = False,
    timeout: Timeout = None,
    config_file: ConfigFile = DEFAULT_CONFIG,
    output: Output = Format.TEXT,
) -> None:
    """Add machines, or cancel ones that do not exist yet.

    It never removes a machine that exists: `remove` does that, by name.
    """
    require_wait(wait=wait, timeout=timeout)
    hint = f"`status {pool}` shows what becomes of the rest"
    goal = Goal(partial(progress.of_scaling, size=size), "running", hint, timeout)
    request = partial(operator.scale, size=size)
    operate(config_file, pool, request, output, goal=goal if wait else None)
