"""The commands that change a pool. Each is one decision, sent down the one write path."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from autoscaler_adapter.cli.options import DEFAULT_CONFIG, ConfigFile, Format, Output, Pool
from autoscaler_adapter.core.model.pool import Change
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
    _operate(config_file, pool, partial(operator.scale, size=size), output)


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
    """Name machines for deletion. It does not drain them."""
    _operate(config_file, pool, partial(operator.remove, names=machines, force=force), output)


def pause(
    pool: Pool, config_file: ConfigFile = DEFAULT_CONFIG, output: Output = Format.TEXT
) -> None:
    """Hold a pool at its size, with no write to its backend."""
    _operate(config_file, pool, partial(operator.set_paused, paused=True), output)


def resume(
    pool: Pool, config_file: ConfigFile = DEFAULT_CONFIG, output: Output = Format.TEXT
) -> None:
    """End a pause."""
    _operate(config_file, pool, partial(operator.set_paused, paused=False), output)


def forget(
    pool: Pool, config_file: ConfigFile = DEFAULT_CONFIG, output: Output = Format.TEXT
) -> None:
    """Drop the records of a pool that is out of the config. Its machines stay."""
    _operate(config_file, pool, operator.forget, output)


def _operate(
    config_file: Path, pool: str, operation: Callable[..., Change | None], output: Format
) -> None:
    from autoscaler_adapter.cli.stored import with_store
    from autoscaler_adapter.cli.views.change import make_change

    with_store(config_file, partial(make_change, name=pool, operation=operation, output=output))
