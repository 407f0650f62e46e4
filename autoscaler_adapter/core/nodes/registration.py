"""Which running machines have no Node."""

from dataclasses import replace

from autoscaler_adapter.core.model.change import ChangeBuilder
from autoscaler_adapter.core.model.limits import MACHINES_PER_WRITE
from autoscaler_adapter.core.model.machine import Machine, Phase
from autoscaler_adapter.core.model.pool import Change, Pool
from autoscaler_adapter.core.nodes.node import NodeIndex

_JOINS_WITHIN = 5 * 60.0
# The autoscaler's 15 minutes include the boot, so a slow one leaves less time to join.
_JOINS_AFTER_REQUEST = 10 * 60.0
_JOINS_NO_SOONER = 60.0


def registration_changes(pool: Pool, index: NodeIndex | None, now: float) -> list[Machine]:
    """The machines whose `unregistered` flag must flip. Without Nodes to see, none has it."""
    if pool.corruption:
        return []
    if index is None:
        return [machine for machine in pool.machines.unsettled if machine.unregistered]
    return [m for m in pool.machines if m.unregistered != (not index.has(m) and _overdue(m, now))]


def record_registration(pool: Pool, now: float, *, index: NodeIndex | None) -> Change | None:
    builder = ChangeBuilder(pool, now)
    for machine in registration_changes(pool, index, now)[:MACHINES_PER_WRITE]:
        if not machine.unregistered:
            what = "no Node has joined"
        else:
            what = "its Node has joined" if index and index.has(machine) else "no Node is awaited"
        builder.put(replace(machine, unregistered=not machine.unregistered), what)
    return builder.change("node")


def _overdue(machine: Machine, now: float) -> bool:
    if machine.phase is not Phase.RUNNING or machine.odd_state or machine.missing_since is not None:
        return False
    due_at = min(machine.since + _JOINS_WITHIN, machine.recorded_at + _JOINS_AFTER_REQUEST)
    return now >= max(due_at, machine.since + _JOINS_NO_SOONER)
