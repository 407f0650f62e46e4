"""The arguments and exit statuses that commands share."""

from collections.abc import Sequence
from difflib import get_close_matches
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from autoscaler_adapter.core.model.errors import AdapterError
from autoscaler_adapter.util.duration import parse_duration
from autoscaler_adapter.util.text import some

PROGRAM = "autoscaler-adapter"
DEFAULT_CONFIG = Path("adapter.yaml")

FAILED = 1  # a problem was found, or the action failed
BAD_USAGE = 2  # or a bad config


class UsageError(AdapterError):
    """An argument that is well formed, but names nothing."""


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"


def require_known(pool: str, known: Sequence[str], where: str) -> None:
    if pool not in known:
        nearest = get_close_matches(pool, known, n=1)
        hint = f"did you mean {nearest[0]}?" if nearest else f"it has {some(known, 10) or 'none'}"
        raise UsageError(f"{where} has no pool {pool!r}; {hint}")


def seconds(text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def _pool_names(context: typer.Context, incomplete: str) -> list[str]:
    from autoscaler_adapter.config import load

    try:
        config = load(Path(context.params.get("config_file") or DEFAULT_CONFIG))
    except AdapterError:
        return []
    return [name for name in config.specs if name.startswith(incomplete)]


ConfigFile = Annotated[
    Path,
    typer.Option(
        "--config",
        "-c",
        envvar="AUTOSCALER_ADAPTER_CONFIG",
        metavar="FILE",
        help="The config file.",
    ),
]
Output = Annotated[Format, typer.Option("--output", "-o", help="Text for people, or JSON.")]
Pool = Annotated[
    str, typer.Argument(metavar="POOL", help="The pool's name.", autocompletion=_pool_names)
]
OnlyPool = Annotated[
    str | None,
    typer.Argument(metavar="POOL", help="Show this pool alone.", autocompletion=_pool_names),
]
