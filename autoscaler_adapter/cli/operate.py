"""Sends an operator's request down the one write path, and reports what came of it."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from autoscaler_adapter.cli.history import entry_json
from autoscaler_adapter.cli.options import Format, UsageError, on_event_loop
from autoscaler_adapter.cli.output import plain, show, show_json, tell, text
from autoscaler_adapter.core.model.pool import Change
from autoscaler_adapter.core.requests.operator import forget


@on_event_loop
async def operate(
    config_file: Path,
    pool: str,
    request: Callable[..., Change | None],
    output: Format,
    *,
    needs_spec: bool = True,
) -> None:
    """A request that does not need the pool's spec also works with an invalid config."""
    from autoscaler_adapter.cli.stored import actor, load_leniently, opened
    from autoscaler_adapter.config import load

    config, invalid = (load(config_file), None) if needs_spec else load_leniently(config_file)
    async with opened(config, pool) as store:
        spec = config.specs.get(pool)
        if spec is None and not invalid and request is not forget:
            hint = "put it back first, or `forget` it"
            raise UsageError(f"pool {pool} is out of the config", hint)
        verdict = await store.write(pool, partial(request, spec=spec), actor=actor())
        entry = verdict.steps[0].entry if verdict.steps else None
        count = verdict.pool.desired_count
        if output is Format.JSON:
            show_json({"pool": pool, "desiredCount": count, "change": entry and entry_json(entry)})
        else:
            what = entry.detail if entry else "nothing to change"
            end = f". The desired count is {count}." if spec else "."
            show(plain(f"{pool}: ") + text(what) + end)
        if entry and entry.machines and await store.leader() is None:
            tell(
                "warning: no replica is reconciling, so the backend will not follow until one runs"
            )
