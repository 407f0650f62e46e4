"""The decisions that follow a listing, whether it succeeded or failed."""

from autoscaler_adapter.core.model.change import ChangeBuilder
from autoscaler_adapter.core.model.errors import Fault
from autoscaler_adapter.core.model.limits import MACHINES_PER_WRITE
from autoscaler_adapter.core.model.listing import Listing
from autoscaler_adapter.core.model.pool import Change, Pool
from autoscaler_adapter.core.model.spec import PoolSpec
from autoscaler_adapter.core.sync.group_pool import GroupObservation
from autoscaler_adapter.core.sync.machine_pool import MachineObservation
from autoscaler_adapter.core.sync.observation import Owner

__all__ = ["Owner", "listing_failed", "observe"]


def observe(
    pool: Pool,
    now: float,
    *,
    spec: PoolSpec,
    listing: Listing,
    owner: Owner,
    limit: int = MACHINES_PER_WRITE,
    recheck: bool = True,
) -> Change | None:
    """Bring the records in line with a listing, about `limit` of them at a time.

    While the change is that large, apply it and call again with the same listing.
    `recheck` asks `owner` about the ids that the pool already holds too, which is slow.
    """
    if pool.corruption:
        return None
    kind = GroupObservation if listing.group else MachineObservation
    return kind(ChangeBuilder(pool, now), spec, listing, owner, limit, recheck).run()


def listing_failed(pool: Pool, now: float, *, fault: Fault) -> Change | None:
    if pool.corruption:
        return None
    builder, status = ChangeBuilder(pool, now), pool.status
    since = status.list_failing_since or now
    builder.update(list_error=fault.replacing(status.list_error), list_failing_since=since)
    builder.note(f"failed: {fault}")
    return builder.change("listing")
