"""Pools whose backend owns a size: what that size means, and what to write next.

A size is a blunt tool, since a backend that is told a lower one picks its own victims. So machines
go by name, a size is lowered only where nobody can be picked, and writes go one at a time.
"""

from dataclasses import replace

from autoscaler_adapter.core.model.change import ChangeBuilder
from autoscaler_adapter.core.model.errors import ErrorKind, Fault
from autoscaler_adapter.core.model.listing import GroupListing, Listing, State
from autoscaler_adapter.core.model.machine import Machine, Phase
from autoscaler_adapter.core.model.pool import Change, Group, GroupWrite, Pool
from autoscaler_adapter.core.model.spec import PoolSpec

_SHOWN_WITHIN = 10 * 60.0
_REMOVALS_PER_WRITE = 50
_GAVE_UP = Fault(ErrorKind.CAPACITY, "the backend could not launch it, and lowered its own size")
_NO_ROOM = Fault(ErrorKind.QUOTA, "the group's max size has been lowered, and has no room for it")
_NOT_SHOWN = Fault(ErrorKind.TRANSIENT, "the group has not shown our write after 10 minutes")


def count_spare(builder: ChangeBuilder, listing: Listing) -> None:
    """A newcomer beyond the size that we expect replaces a member that has yet to be ended."""
    known, listed = builder.status.group, listing.group
    if known is None or listed is None:
        return
    expected = (known.size, known.pending.size) if known.pending else (known.size,)
    if listed.size in expected and listed.size < _present(listed) - known.surge:
        _update(builder, replace(known, surge=known.surge + 1))


def use_spare(builder: ChangeBuilder) -> bool:
    known = builder.status.group
    if known is None or known.surge == 0:
        return False
    _update(builder, replace(known, surge=known.surge - 1))
    return True


def gave_up_on(pool: Pool, machine: Machine, listing: Listing) -> bool:
    """Whether its removal was sent long ago. Under a reused id, it cannot be sent again."""
    write = pool.status.group.pending if pool.status.group else None
    return write is not None and machine.name in write.machines and _expired(write, listing)


def observe_size(builder: ChangeBuilder, spec: PoolSpec, listing: Listing) -> None:
    """Take note of the group's size, once the records agree with its members."""
    listed, known = listing.group, builder.status.group
    if listed is None:
        _update(builder, None)
        return
    pool = builder.result()
    write = known.pending if known else None
    shown = write if write and _shown(pool, write, listing) else None
    waiting = write is not None and not shown and not _expired(write, listing)
    held = pool.desired_count + len(_awaiting_removal(pool))
    surge = min(known.surge if known else 0, max(0, held - listed.size))
    drifted_from = known.drifted_from if known else None
    if not waiting:
        if write and not shown:
            _blame(builder, pool, write)
        filled = held - surge - sum(m.wanted and not m.listed for m in pool.machines.unsettled)
        covered = _cover(builder, spec, listing, listed, shown, filled)
        lowered = write is None and (known is None or listed.size < known.size)
        if listed.size >= covered:
            drifted_from = None
        elif lowered and drifted_from is None:
            drifted_from = covered
    if drifted_from is not None:
        lost_to_drift = max(0, drifted_from - listed.size)
    else:
        missing = sum(m.missing_since is not None for m in pool.machines.unsettled)
        lost_to_drift = min(known.lost_to_drift, missing) if known else 0
    pending = write if waiting else None
    bounds = listed.min_size, listed.max_size
    group = Group(listed.size, *bounds, surge, pending, drifted_from, lost_to_drift, listed.problem)
    if group != known:
        builder.note(f"the group's size is {listed.size}")
    _update(builder, group)


def _blame(builder: ChangeBuilder, pool: Pool, write: GroupWrite) -> None:
    """A write that had no effect is made again, perhaps for ever, so it must show as failing."""
    if write.machines:
        waiting = [m for m in _awaiting_removal(pool) if m.name in write.machines]
    else:
        waiting = [m for m in _unfilled(pool) if m.created_at is None and m.recorded_at <= write.at]
    for machine in waiting:
        builder.put(replace(machine, error=machine.error or _NOT_SHOWN), "the write has not shown")


def _cover(
    builder: ChangeBuilder,
    spec: PoolSpec,
    listing: Listing,
    listed: GroupListing,
    write: GroupWrite | None,
    filled: int,
) -> int:
    """Mark the unfilled records that the size has room for, and fail those whose launch failed.

    Returns the size that accounts for everything which the backend has taken on.
    """
    asked = write.size if write and write.accepted and listed.gives_up else listed.size
    covered, pool = filled, builder.result()
    last_place = listed.max_size + len(_awaiting_removal(pool))
    for place, record in enumerate(_unfilled(pool), start=filled + 1):
        machine = record
        if machine.created_at is None:
            if place > max(asked, listed.size):
                if place > last_place:
                    builder.put(machine.failed(_NO_ROOM, builder.now), f"failed ({_NO_ROOM})")
                continue
            machine = replace(machine, created_at=write.at if write else builder.now, error=None)
        fault = _launch_failure(listing, listed, machine, place)
        if fault:
            builder.put(machine.failed(fault, builder.now), f"failed ({fault})")
            builder.back_off(spec)
        else:
            builder.put(machine, "launching")
            covered += 1
    return covered


def _launch_failure(
    listing: Listing, listed: GroupListing, machine: Machine, place: int
) -> Fault | None:
    asked_at = machine.created_at or 0.0
    if listed.gives_up and place > listed.size:
        return listed.launch_failure or _GAVE_UP
    failed_at = listed.launch_failed_at or listing.begun_at
    return listed.launch_failure if failed_at >= asked_at else None


def next_write(
    pool: Pool, spec: PoolSpec, listing: Listing, now: float, *, may_remove: bool, may_resize: bool
) -> GroupWrite | None:
    """What to send next. `listing` is the latest, and already observed."""
    known, listed = pool.status.group, listing.group
    # Two pools on one group would undo each other's writes.
    if known is None or listed is None or pool.paused(spec) or pool.status.conflicts:
        return None
    alive = {m.provider_id for m in listed.members if m.state is not State.DELETING}
    named = [m.name for m in _awaiting_removal(pool) if m.provider_id in alive]
    if write := known.pending:
        due = may_remove if write.machines else may_resize
        return _repeated(write, spec, listing, listed, named, now) if due else None
    if named and may_remove:
        batch = tuple(named[: 1 if listed.reuses_ids else _REMOVALS_PER_WRITE])
        return GroupWrite(now, listed.size, listed.size - len(batch), batch, now)
    size = _next_size(pool, known, listed, len(named))
    return (
        GroupWrite(now, listed.size, size, (), now) if may_resize and size != listed.size else None
    )


def _next_size(pool: Pool, known: Group, listed: GroupListing, named: int) -> int:
    highest = pool.desired_count + named - known.surge
    given_up = sum(m.phase is Phase.FAILED and not m.listed for m in pool.machines.unsettled)
    if listed.size < highest - given_up:
        return max(listed.size, min(highest - given_up, listed.max_size))
    if listed.size > highest and listed.can_lower and not named:
        return min(listed.size, max(highest, _present(listed), listed.min_size))
    return listed.size


def _repeated(
    write: GroupWrite,
    spec: PoolSpec,
    listing: Listing,
    listed: GroupListing,
    named: list[str],
    now: float,
) -> GroupWrite | None:
    """A write whose answer was lost is sent again as it was, once a listing would have shown it."""
    if write.accepted or listing.begun_at - write.tried_at < spec.lost_after:
        return None
    if write.machines:
        left = tuple(name for name in write.machines if name in named)
        return (
            replace(write, machines=left, tried_at=now) if left and not listed.reuses_ids else None
        )
    safe = write.size > listed.size or (listed.can_lower and write.size >= _present(listed))
    return replace(write, tried_at=now) if safe else None


def write_begun(pool: Pool, now: float, *, spec: PoolSpec, write: GroupWrite) -> Change | None:
    known = pool.status.group
    if known is None or pool.paused(spec):
        return None
    builder = ChangeBuilder(pool, now)
    _update(builder, replace(known, pending=write))
    if write.machines:
        builder.note("removing", *write.machines)
    else:
        builder.note(f"resizing the group from {write.size_before} to {write.size}")
    return builder.change("backend")


def write_ended(
    pool: Pool, now: float, *, spec: PoolSpec, write: GroupWrite, fault: Fault | None
) -> Change | None:
    known = pool.status.group
    if known is None or pool.corruption:
        return None
    builder = ChangeBuilder(pool, now)
    builder.note(f"the write failed ({fault})" if fault else "the write was accepted")
    if known.pending and known.pending.at == write.at:
        in_doubt = fault is None or fault.kind is ErrorKind.TRANSIENT
        pending = replace(write, tried_at=now, accepted=fault is None) if in_doubt else None
        _update(builder, replace(known, pending=pending))
    if fault and write.machines:
        for machine in _awaiting_removal(pool):
            if machine.name in write.machines:
                builder.put(machine.failed(fault, now), "not removed")
    elif fault and write.size > write.size_before:
        for machine in _unfilled(pool):
            if machine.recorded_at > write.at or (machine.created_at or now) < write.at:
                continue
            if fault.kind.passes:
                builder.put(replace(machine, error=fault.replacing(machine.error)), "waiting")
            else:
                builder.put(machine.failed(fault, now), "failed")
                builder.back_off(spec)
    return builder.change("backend")


def _shown(pool: Pool, write: GroupWrite, listing: Listing) -> bool:
    listed = listing.group
    if listed is None or listing.begun_at <= write.at:
        return False
    if write.machines:
        return not any(m.name in write.machines for m in _awaiting_removal(pool))
    if listed.gives_up and write.accepted and listing.begun_at > write.tried_at:
        return True
    return (
        listed.size >= write.size if write.size > write.size_before else listed.size <= write.size
    )


def _expired(write: GroupWrite, listing: Listing) -> bool:
    return listing.begun_at - write.at >= _SHOWN_WITHIN


def _awaiting_removal(pool: Pool) -> list[Machine]:
    named = (m for m in pool.machines.unsettled if not m.wanted)
    return [m for m in named if m.listed and m.deleted_at is None]


def _unfilled(pool: Pool) -> list[Machine]:
    requested = (m for m in pool.machines.unsettled if m.phase is Phase.REQUESTED)
    return sorted(requested, key=lambda m: (m.created_at is None, m.recorded_at, m.name))


def _present(listed: GroupListing) -> int:
    return sum(member.state is not State.DELETING for member in listed.members)


def _update(builder: ChangeBuilder, group: Group | None) -> None:
    builder.status = replace(builder.status, group=group)
