"""Making an operator's change, and telling what came of it."""

from collections.abc import Callable
from functools import partial

from autoscaler_adapter.cli.options import Format, UsageError
from autoscaler_adapter.cli.output import show, show_json, tell, text
from autoscaler_adapter.cli.stored import actor, require_pool
from autoscaler_adapter.cli.views.history import entry_json
from autoscaler_adapter.config import Config
from autoscaler_adapter.core.model.pool import Change
from autoscaler_adapter.core.requests.operator import forget
from autoscaler_adapter.store import Store


async def make_change(
    config: Config,
    store: Store,
    *,
    name: str,
    operation: Callable[..., Change | None],
    output: Format,
) -> None:
    require_pool(config, store, name)
    spec = config.specs.get(name)
    if spec is None and operation is not forget:
        raise UsageError(f"pool {name} is out of the config; put it back first, or `forget` it")
    verdict = await store.write(name, partial(operation, spec=spec), actor=actor())
    entry = verdict.steps[0].entry if verdict.steps else None
    count = verdict.pool.desired_count
    if output is Format.JSON:
        show_json({"pool": name, "desiredCount": count, "change": entry and entry_json(entry)})
    else:
        what = entry.detail if entry else "nothing to change"
        show(text(f"{name}: {what}" + (f". The desired count is {count}." if spec else ".")))
    if entry and entry.machines and await store.leader() is None:
        tell("warning: no replica is reconciling, so the backend will not follow until one runs")
