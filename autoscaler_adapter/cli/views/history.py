"""History entries, as JSON and as a table."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from rich.console import RenderableType
from rich.padding import Padding
from rich.text import Text

from autoscaler_adapter.cli.options import Format
from autoscaler_adapter.cli.output import console, show, show_json, table, tell, text, timestamp
from autoscaler_adapter.cli.stored import require_pool
from autoscaler_adapter.config import Config
from autoscaler_adapter.core.model.history import Entry, Outcome, Totals
from autoscaler_adapter.store import Store

# A table that nothing narrows shows this many. JSON is never cut.
_LATEST = 200
_TABLE_WIDTH = 130


async def show_history(
    config: Config,
    store: Store,
    *,
    pool: str | None,
    machine: str | None,
    since: float | None,
    output: Format,
) -> None:
    whole = output is Format.JSON or since is not None or machine is not None
    entries = await store.history(pool, machine=machine, since=since, limit=0 if whole else _LATEST)
    # A forgotten pool is unknown, but still has a history.
    if pool is not None and not entries and not await store.history(pool, limit=1):
        require_pool(config, store, pool)

    if output is Format.JSON:
        show_json({"entries": [entry_json(entry) for entry in entries]})
    elif not entries:
        tell("No history matches.")
    else:
        show(*_as_text(entries))
        if not whole and len(entries) == _LATEST:
            tell(f"These are the latest {_LATEST} entries; --since goes further back.")


def totals_json(totals: Totals) -> dict[str, object]:
    return {
        "desiredCount": totals.desired_count,
        "dsChecksum": totals.ds_checksum,
        "csChecksum": totals.cs_checksum,
    }


def entry_json(entry: Entry) -> object:
    return {
        "at": timestamp(entry.at),
        "pool": entry.pool,
        "actor": entry.actor,
        "action": entry.action,
        "outcome": entry.outcome,
        "detail": entry.detail,
        "repeats": entry.repeats,
        "before": totals_json(entry.before),
        "after": totals_json(entry.after),
        "machines": [
            {
                "name": machine.name,
                "providerID": machine.provider_id or None,
                "phase": machine.phase,
            }
            for machine in entry.machines
        ],
    }


def _as_text(entries: Sequence[Entry]) -> Iterator[RenderableType]:
    """A table, or where that would squeeze the change, a heading and a paragraph for each entry."""
    if console().width >= _TABLE_WIDTH:
        headers = ["TIME (UTC)", "POOL", "ACTOR", "DESIRED", "CHECKSUM", "CHANGE"]
        yield table(headers, map(_row, entries))
        return
    for at, pool, actor, desired, checksum, change in map(_row, entries):
        yield text(f"{at} UTC  {pool}  {actor}  desired {desired}  checksum {checksum}", "bold")
        yield Padding.indent(change, 4)


def _row(entry: Entry) -> tuple[str, str, str, str, str, Text]:
    before, after = entry.before, entry.after
    repeats = f" ({entry.repeats} times)" if entry.repeats > 1 else ""
    style = "red" if entry.outcome is Outcome.REFUSED else ""
    return (
        f"{datetime.fromtimestamp(entry.at, UTC):%m-%d %H:%M:%S}",
        entry.pool,
        entry.actor,
        _step(before.desired_count, after.desired_count),
        _step(_short(before.ds_checksum), _short(after.ds_checksum)),
        text(f"{entry.action}: {entry.detail}{repeats}", style),
    )


def _step(before: object, after: object) -> str:
    return str(after) if before == after else f"{before} > {after}"


def _short(checksum: str) -> str:
    return checksum.rpartition(":")[2][:4] or "-"
