"""The verdict on each stored pool. Loading the store has recomputed the checksums already."""

from collections.abc import Sequence
from dataclasses import dataclass

from autoscaler_adapter.cli.options import PROGRAM, Format
from autoscaler_adapter.cli.output import show, show_json, table, tell, text
from autoscaler_adapter.cli.stored import actor, pool_names
from autoscaler_adapter.cli.views.history import totals_json
from autoscaler_adapter.config import Config
from autoscaler_adapter.core.model.errors import AdapterError
from autoscaler_adapter.core.model.history import Totals
from autoscaler_adapter.core.model.pool import Pool
from autoscaler_adapter.reconcile.repair import repair_pool
from autoscaler_adapter.store import Store


@dataclass(frozen=True, slots=True)
class _Finding:
    pool: Pool  # after any repair
    problem: str | None = None

    @property
    def ok(self) -> bool:
        return self.pool.corruption is None

    @property
    def repaired(self) -> bool:
        return self.ok and self.problem is not None


async def verify_pools(config: Config, store: Store, *, repair: bool, output: Format) -> bool:
    """Print the findings, and return whether every pool is now intact."""
    names = [name for name in pool_names(config, store) if name in store.pools]
    findings = [await _examine(config, store, name, repair) for name in names]
    if output is Format.JSON:
        show_json({"pools": [_as_json(finding) for finding in findings]})
    elif not findings:
        tell(f"Nothing is stored for the cluster {config.cluster} yet.")
    else:
        show(table(["POOL", "DESIRED", "MACHINES", "RESULT"], map(_row, findings)))
        if not repair and any(f.pool.corruption and f.pool.corruption.repairable for f in findings):
            tell(f"A damaged pool is paused until `{PROGRAM} verify --repair` rebuilds it.")
    return all(finding.ok for finding in findings)


async def _examine(config: Config, store: Store, name: str, repair: bool) -> _Finding:
    corruption = store.pool(name).corruption
    problem = corruption.cause if corruption else None
    if corruption and repair and corruption.repairable:
        if name not in config.specs:
            problem = f"{problem}; to repair the pool, put it back in the config"
        else:
            try:
                await repair_pool(config, store, name, actor())
            except AdapterError as error:
                problem = f"{problem}; the repair failed: {error}"
    return _Finding(store.pool(name), problem)


def _as_json(finding: _Finding) -> object:
    return {
        "name": finding.pool.name,
        "ok": finding.ok,
        "repaired": finding.repaired,
        "problem": finding.problem,
        **totals_json(Totals.of(finding.pool)),
    }


def _row(finding: _Finding) -> Sequence[object]:
    if finding.repaired:
        result = text(f"repaired: {finding.problem}", "yellow")
    else:
        result = text("ok", "green") if finding.ok else text(f"damaged: {finding.problem}", "red")
    pool = finding.pool
    return pool.name, pool.checksums.desired_count, len(pool.machines), result
