"""All that commands print passes through here: redacted, and never read as markup or escapes."""

import json
import sys
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, TypeAlias

from autoscaler_adapter.util.text import printable

if TYPE_CHECKING:
    from rich.console import Console, RenderableType
    from rich.text import Text

Part: TypeAlias = "RenderableType"

# In a pipe, a row stays on one line for grep.
_UNWRAPPED = 100_000


def text(value: object, style: str = "") -> "Text":
    from rich.text import Text

    return value if isinstance(value, Text) else Text(printable(str(redacted(str(value)))), style)


def indented(value: object, columns: int) -> Part:
    from rich.padding import Padding

    return Padding.indent(text(value), columns)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Part:
    """On a narrow terminal, cells fold: an id or a cause is never cut short."""
    from rich.table import Column, Table

    grid = Table(*(Column(h, overflow="fold") for h in headers), box=None, pad_edge=False)
    for row in rows:
        grid.add_row(*map(text, row))
    return grid


def console() -> "Console":
    from rich.console import Console

    width = None if sys.stdout.isatty() else _UNWRAPPED
    return Console(width=width, markup=False, emoji=False, highlight=False)


def show(*parts: Part) -> None:
    screen = console()
    with screen.capture() as capture:
        for part in parts:
            screen.print(part)
    print("\n".join(line.rstrip() for line in capture.get().splitlines()), flush=True)


def show_json(data: object, *, one_line: bool = False) -> None:
    print(json.dumps(redacted(data), indent=None if one_line else 2), flush=True)


def tell(message: str) -> None:
    """Write to standard error, which keeps standard output for the result."""
    lines = str(redacted(message)).split("\n")
    print("\n".join(map(printable, lines)), file=sys.stderr, flush=True)


def redacted(data: object) -> object:
    """Redact each value by itself, so that a secret such as `null` cannot break the syntax."""
    from autoscaler_adapter.telemetry import redact

    if isinstance(data, dict):
        return {key: redacted(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [redacted(value) for value in data]
    return redact(str(data)) if isinstance(data, str) else data


def timestamp(at: float | None) -> str | None:
    if at is None:
        return None
    try:
        return datetime.fromtimestamp(at, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"
    except (ValueError, OverflowError, OSError):  # a record that was edited by hand
        return None
