"""The minimum that the schedules call for is stored, so that every replica tells the same one."""

from dataclasses import replace

from autoscaler_adapter.core.model.pool import Change, Pool
from autoscaler_adapter.core.model.schedule import ruling_schedule
from autoscaler_adapter.core.model.spec import PoolSpec


def follow_schedules(pool: Pool, now: float, *, spec: PoolSpec) -> Change | None:
    """Also in a paused pool, so that the right minimum holds from the moment it is resumed."""
    if pool.corruption or not pool.status.listed:
        return None
    ruling = ruling_schedule((s for s in spec.schedules if s.min > spec.min), now)
    least, name = (ruling.min, str(ruling.window)) if ruling else (0, "")
    before = pool.status
    if (least, name) == (before.scheduled_min, before.scheduled_by):
        return None
    detail = f"min is {least} by the schedule {name}" if ruling else f"min is {spec.min} again"
    if before.scheduled_by not in ("", name):
        detail += f", after {before.scheduled_min} by the schedule {before.scheduled_by}"
    status = replace(before, scheduled_min=least, scheduled_by=name)
    return Change("schedule", detail, status=status)
