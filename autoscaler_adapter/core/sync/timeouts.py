"""Ending the wait for a machine that does not come up."""

import math

from autoscaler_adapter.core.model.change import ChangeBuilder
from autoscaler_adapter.core.model.errors import ErrorKind, Fault
from autoscaler_adapter.core.model.limits import MACHINES_PER_WRITE
from autoscaler_adapter.core.model.listing import GroupListing
from autoscaler_adapter.core.model.machine import Machine, Phase
from autoscaler_adapter.core.model.pool import Pool
from autoscaler_adapter.core.model.spec import PoolSpec
from autoscaler_adapter.util.duration import format_duration
from autoscaler_adapter.util.text import clip, counted


def fail_overdue(
    builder: ChangeBuilder, spec: PoolSpec, at: float, group: GroupListing | None = None
) -> None:
    """Fail the requests that were not met `at` that time, so that the autoscaler moves on."""
    pool = builder.result()
    if pool.paused(spec):
        return
    for machine in pool.machines.unsettled:
        overdue = _can_fail(machine) and machine.deadline(spec.timeouts) <= at
        if overdue and builder.touched < MACHINES_PER_WRITE:
            last = _last_cause(pool, machine, group)
            message = f"not running after {format_duration(spec.timeouts.create)}: {last.message}"
            if machine.lost_launches:
                message += f" ({counted(machine.lost_launches)} made for it vanished while booting)"
            builder.fail(machine, Fault(last.kind, clip(message)), spec)


def next_deadline(pool: Pool, spec: PoolSpec, after: float) -> float:
    deadlines = (m.deadline(spec.timeouts) for m in pool.machines.unsettled if _can_fail(m))
    return min((deadline for deadline in deadlines if deadline > after), default=math.inf)


def _can_fail(machine: Machine) -> bool:
    return machine.phase in (Phase.REQUESTED, Phase.CREATING) and not machine.may_hold_pods


def _last_cause(pool: Pool, machine: Machine, group: GroupListing | None) -> Fault:
    if (
        group
        and group.launch_failure
        and (group.launch_failed_at or math.inf) >= machine.recorded_at
    ):
        return group.launch_failure
    return pool.status.list_error or machine.error or Fault(ErrorKind.TRANSIENT, machine.waits_for)
