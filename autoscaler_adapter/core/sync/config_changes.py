"""Recording in history which of a pool's config keys have changed."""

from dataclasses import replace

from autoscaler_adapter.core.model.pool import Change, Pool
from autoscaler_adapter.core.model.spec import PoolSpec
from autoscaler_adapter.util.text import some

_KEYS_SHOWN = 12


def record_config(pool: Pool, now: float, *, spec: PoolSpec) -> Change | None:
    """The digests are stored with the pool, so a restart or a new leader adds no entry."""
    status = pool.status
    if not spec.key_digests or spec.key_digests == status.key_digests:
        return None
    if pool.corruption or not (status.listed or status.list_error):
        return None
    before, after = dict(status.key_digests), dict(spec.key_digests)
    differences = {
        "changed": [key for key in after if key in before and before[key] != after[key]],
        "added": [key for key in after if key not in before],
        "removed": [key for key in before if key not in after],
    }
    told = (f"{how} {some(keys, _KEYS_SHOWN)}" for how, keys in differences.items() if keys)
    detail = "; ".join(told) if before else "started tracking config changes"
    return Change("config", detail, status=replace(status, key_digests=spec.key_digests))
