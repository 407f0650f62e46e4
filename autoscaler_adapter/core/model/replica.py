"""The replicas that serve a cluster, and what is wrong with the cluster as a whole."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from autoscaler_adapter.core.model.conditions import Condition, ConditionType
from autoscaler_adapter.util.duration import format_duration

# The autoscaler calls Refresh once a loop, by default every 10 s; a slow loop takes minutes.
_SILENT_AFTER = 5 * 60.0


@dataclass(frozen=True, slots=True)
class RunningCall:
    """A driver call that has not returned yet."""

    pool: str
    verb: str
    machine: str  # empty if the call is not about one
    started_at: float


@dataclass(frozen=True, slots=True)
class Replica:
    """A replica's report on itself. It outlives the replica, to keep the last Refresh."""

    name: str
    started_at: float
    alive_until: float
    last_refresh_at: float | None = None
    certificates_end_at: float | None = None
    conditions: tuple[Condition, ...] = ()


def last_refresh_at(replicas: Sequence[Replica]) -> float | None:
    return max((r.last_refresh_at for r in replicas if r.last_refresh_at), default=None)


def cluster_conditions(
    replicas: Sequence[Replica], leader: str | None, now: float
) -> list[Condition]:
    found = []
    if leader is None:
        found.append(ConditionType.NO_RECONCILER.because("no replica holds the lease"))
    alive = [replica for replica in replicas if replica.alive_until > now]
    refreshed_at = last_refresh_at(replicas)
    silent_for = now - (refreshed_at or min((r.started_at for r in alive), default=now))
    if alive and silent_for > _SILENT_AFTER:
        silence = format_duration(silent_for // 60 * 60)
        found.append(ConditionType.AUTOSCALER_SILENT.because(f"no Refresh for {silence}"))
    for replica in alive:
        found += [replace(c, cause=f"{replica.name}: {c.cause}") for c in replica.conditions]
    return found
