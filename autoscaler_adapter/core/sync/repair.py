"""Finding corruption in a stored pool, and repairing it from a listing."""

from dataclasses import replace

from autoscaler_adapter.core.model.checksum import Checksums
from autoscaler_adapter.core.model.errors import Code, RefusedError
from autoscaler_adapter.core.model.index import MachineIndex
from autoscaler_adapter.core.model.limits import MAX_RECORDS
from autoscaler_adapter.core.model.listing import Listing, State
from autoscaler_adapter.core.model.machine import Machine, Phase
from autoscaler_adapter.core.model.pool import Change, Corruption, Pool
from autoscaler_adapter.core.model.spec import PoolSpec
from autoscaler_adapter.core.sync.observe import Owner, observe
from autoscaler_adapter.util.text import counted


def find_corruption(stored: Checksums, machines: MachineIndex) -> Corruption | None:
    actual = machines.checksums
    if stored.desired_count != actual.desired_count:
        wanted = counted(actual.desired_count)
        cause = f"desiredCount is {stored.desired_count}, with {wanted} wanted"
    elif stored.ds_checksum != actual.ds_checksum:
        cause = "dsChecksum does not match the wanted machines"
    elif stored.cs_checksum != actual.cs_checksum:
        cause = "csChecksum does not match the running and deleting machines"
    elif stored.digest != actual.digest:
        cause = "a machine's phase or providerID does not match the digest"
    else:
        return None
    return Corruption(cause, stored)


def repair(
    pool: Pool, now: float, *, spec: PoolSpec, listing: Listing, owner: Owner
) -> Change | None:
    """Rebuild the records from a listing. Of the stored ones, only names and requests are kept."""
    if pool.corruption is None:
        return None
    if not pool.corruption.repairable:
        raise RefusedError(Code.FAILED_PRECONDITION, f"pool {pool.name}: {pool.corruption.cause}")
    alive = {
        listed.provider_id if listing.group else listed.name
        for listed in listing.machines
        if listed.state is not State.DELETING
    }
    kept, orphaned = [], list(pool.status.orphaned_tokens)
    for machine in pool.machines:
        key = machine.provider_id if listing.group else machine.name
        if key in alive:
            alive.remove(key)
            found = Machine(machine.name, Phase.CREATING, now, machine.recorded_at, created_at=now)
            found = replace(
                found,
                inherited_at=machine.inherited_at,
                former_names=machine.former_names,
                tokens=machine.tokens,
                launch_hash=machine.launch_hash,
            )
            kept.append(replace(found, provider_id=key if listing.group else "", adopted=True))
        elif machine.phase in (Phase.REQUESTED, Phase.FAILED) and not machine.listed:
            kept.append(replace(machine, provider_id=""))
        else:
            orphaned += machine.tokens
    # The names in a replacement may no longer mean the same machines.
    replacing = replace(pool.status.replacing, active=())
    status = replace(pool.status, orphaned_tokens=tuple(orphaned), replacing=replacing)
    rebuilt = replace(pool, machines=MachineIndex().changed(kept), status=status, corruption=None)
    if seen := observe(
        rebuilt, now, spec=spec, listing=listing, owner=owner, limit=2 * MAX_RECORDS
    ):
        rebuilt = rebuilt.apply(seen)
    detail = f"rebuilt from a listing, as {pool.corruption.cause}"
    return Change("repair", detail, tuple(rebuilt.machines), status=rebuilt.status, rewrite=True)
