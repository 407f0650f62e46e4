"""All that commands print passes through here: masked, and never read as markup or escape codes."""

import json
import sys
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from autoscaler_adapter.telemetry import redact
from autoscaler_adapter.util.text import printable

# In a pipe, a row stays on one line for grep.
_UNWRAPPED = 100_000


def text(value: object, style: str = "") -> Text:
    return Text(printable(redact(str(value))), style)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """On a narrow terminal, cells fold: an id or a cause is never cut short."""
    grid = Table(box=None, pad_edge=False, header_style="bold")
    for header in headers:
        grid.add_column(header, overflow="fold")
    for row in rows:
        grid.add_row(*(cell if isinstance(cell, Text) else text(cell) for cell in row))
    return grid


def console() -> Console:
    width = None if sys.stdout.isatty() else _UNWRAPPED
    return Console(width=width, markup=False, emoji=False, highlight=False)


def show(*parts: RenderableType) -> None:
    screen = console()
    with screen.capture() as capture:
        for part in parts:
            screen.print(part)
    print("\n".join(line.rstrip() for line in capture.get().splitlines()), flush=True)


def show_json(data: object, *, one_line: bool = False) -> None:
    print(json.dumps(masked(data), indent=None if one_line else 2), flush=True)


def tell(message: str) -> None:
    """Write to standard error, which keeps standard output for the result."""
    print("\n".join(map(printable, redact(message).split("\n"))), file=sys.stderr, flush=True)


def masked(data: object) -> object:
    """Mask each value by itself, so that a secret such as `null` cannot break the syntax."""
    if isinstance(data, dict):
        return {key: masked(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [masked(value) for value in data]
    return redact(str(data)) if isinstance(data, str) else data


def timestamp(at: float | None) -> str | None:
    if at is None:
        return None
    try:
        return datetime.fromtimestamp(at, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"
    except (ValueError, OverflowError, OSError):  # a record that was edited by hand
        return None


def age(at: float, now: float) -> str:
    seconds = max(now - at, 0)
    for unit, size in (("d", 86_400), ("h", 3_600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f}{unit}"
    return f"{seconds:.0f}s"
