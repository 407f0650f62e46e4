"""The replicas that serve a cluster, and what is wrong with the cluster as a whole."""

from collections.abc import Sequence
from dataclasses import dataclass

from autoscaler_adapter.core.conditions import Condition
from autoscaler_adapter.core.duration import format_duration

# The autoscaler calls Refresh once a loop, by default every 10 s; a slow loop takes minutes.
_SILENT_AFTER = 5 * 60.0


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
        cure = "start `autoscaler-adapter serve`, or read its log"
        found.append(Condition("NoReconciler", f"no replica holds the lease; {cure}"))
    alive = [replica for replica in replicas if replica.alive_until > now]
    refreshed_at = last_refresh_at(replicas)
    silent_for = now - (refreshed_at or min((r.started_at for r in alive), default=now))
    if alive and silent_for > _SILENT_AFTER:
        found.append(
            Condition(
                "AutoscalerSilent",
                f"no Refresh for {format_duration(silent_for // 60 * 60)}; check that the "
                "cluster-autoscaler runs, and that its cloud config points here",
            )
        )
    for replica in alive:
        found += [Condition(c.type, f"{replica.name}: {c.message}") for c in replica.conditions]
    return found
