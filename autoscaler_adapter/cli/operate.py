"""Stores an operator's request, and prints the result."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from autoscaler_adapter.cli.json_output import entry_json
from autoscaler_adapter.cli.options import Format, UsageError, on_event_loop
from autoscaler_adapter.cli.output import plain, show, show_json, tell, text
from autoscaler_adapter.cli.wait import Goal, wait_for
from autoscaler_adapter.core.model.pool import Change
from autoscaler_adapter.core.model.spec import PoolSpec
from autoscaler_adapter.core.requests.operator import forget

if TYPE_CHECKING:
    from autoscaler_adapter.config import Config


@on_event_loop
async def operate(
    config_file: Path,
    pool: str,
    request: Callable[..., Change | None],
    output: Format,
    *,
    needs_spec: bool = True,
    goal: Goal | None = None,
) -> None:
    """A request that does not need the pool's spec also works with an invalid config."""
    from autoscaler_adapter.cli.stored import actor, load_leniently, opened
    from autoscaler_adapter.config import load

    config, invalid = (load(config_file), None) if needs_spec else load_leniently(config_file)
    async with opened(config, pool) as store:
        optional = invalid or request is forget
        spec = config.specs.get(pool) if optional else require_configured(config, pool)
        verdict = await store.write(pool, partial(request, spec=spec), actor=actor())
        entry = verdict.steps[0].entry if verdict.steps else None
        count = verdict.pool.desired_count
        if output is Format.JSON:
            show_json({"pool": pool, "desiredCount": count, "change": entry and entry_json(entry)})
        else:
            what = entry.detail if entry else "nothing to change"
            surge = f", with a surge of {n}" if (n := verdict.pool.surge()) else ""
            end = f". The desired count is {count}{surge}." if spec else "."
            show(plain(f"{pool}: ") + text(what) + end)
        if goal:
            await wait_for(goal, config, store, pool)
        elif entry and entry.machines and await store.leader() is None:
            tell(
                "warning: no replica is reconciling, so the backend will not follow until one runs"
            )


def require_configured(config: "Config", pool: str) -> PoolSpec:
    if pool not in config.specs:
        raise UsageError(f"pool {pool} is out of the config", "put it back first, or `forget` it")
    return config.specs[pool]
