"""When the autoscaler's Lease should move, where each autoscaler shares a pod with one replica.

An autoscaler names itself in the Lease by its host name, and renews it whether or not its replica
works. So a replica that does work has to take the Lease for the autoscaler beside it.
"""

from collections.abc import Sequence

from autoscaler_adapter.core.model.replica import ALIVE_FOR, Replica


def reports_from(host: str, replicas: Sequence[Replica], now: float) -> bool:
    return any(replica.alive_until > now for replica in _on(host, replicas))


def is_stranded(holder: str, replicas: Sequence[Replica], working_for: float, now: float) -> bool:
    """Whether the Lease's holder has no replica to call. The asker has worked for `working_for`."""
    if not holder or reports_from(holder, replicas, now):
        return False
    last = max(_on(holder, replicas), key=lambda replica: replica.started_at, default=None)
    shut_down = last is not None and not last.running
    # After an outage that hit every replica, the first one back must let the others report.
    return shut_down or working_for >= ALIVE_FOR


def _on(host: str, replicas: Sequence[Replica]) -> list[Replica]:
    """A replica's name is its host's, a dash, and its process id."""
    return [replica for replica in replicas if replica.name.rpartition("-")[0] == host]
