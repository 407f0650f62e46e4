"""What a listing means for a pool's records."""

from collections.abc import Callable
from dataclasses import replace

from autoscaler_adapter.core.model.change import ChangeBuilder
from autoscaler_adapter.core.model.errors import ErrorKind, Fault
from autoscaler_adapter.core.model.health import mass_loss
from autoscaler_adapter.core.model.limits import MACHINES_PER_WRITE, MAX_RECORDS
from autoscaler_adapter.core.model.listing import Listed, Listing, State
from autoscaler_adapter.core.model.machine import Machine, Phase, Reason
from autoscaler_adapter.core.model.pool import Change, Pool
from autoscaler_adapter.core.model.spec import PoolSpec
from autoscaler_adapter.core.sync import group
from autoscaler_adapter.util.text import counted

# The autoscaler gives up after 15 minutes, and from 1.35 backs off only if we failed it first.
APPEARS_WITHIN = 14 * 60.0
_CONFLICTS_SHOWN = 3

_NEVER_APPEARED = Fault(ErrorKind.TRANSIENT, "the backend has not listed it after 14 minutes")
_NEVER_STAYED = Fault(ErrorKind.TRANSIENT, "each machine made for it vanished before it came up")
_FAILED_SILENTLY = Fault(ErrorKind.TRANSIENT, "the backend lists it as failed")
_OUTLIVED_DELETE = Fault(ErrorKind.TRANSIENT, "its delete succeeds, but the backend still lists it")

Owner = Callable[[str], str | None]
"""The other configured pool that holds a providerID, if there is one."""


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
    return _Observation(ChangeBuilder(pool, now), spec, listing, owner, limit, recheck).run()


def listing_failed(pool: Pool, now: float, *, fault: Fault) -> Change | None:
    if pool.corruption:
        return None
    builder = ChangeBuilder(pool, now)
    builder.status = replace(
        pool.status,
        list_error=fault.replacing(pool.status.list_error),
        list_failing_since=pool.status.list_failing_since or now,
    )
    builder.note(f"failed: {fault}")
    return builder.change("listing")


class _Observation:
    def __init__(
        self,
        builder: ChangeBuilder,
        spec: PoolSpec,
        listing: Listing,
        owner: Owner,
        limit: int,
        recheck: bool,
    ) -> None:
        self.builder, self.pool, self.now = builder, builder.pool, builder.now
        self.spec, self.listing, self.owner, self.limit = spec, listing, owner, limit
        self.reuses_ids = listing.group is not None and listing.group.reuses_ids
        self.recheck = recheck or bool(self.pool.status.conflicts)
        self.present: set[str] = set()
        self.unknown: list[Listed] = []
        self.conflicts: list[str] = []

    @property
    def full(self) -> bool:
        return self.builder.touched >= self.limit

    def run(self) -> Change | None:
        # Each step counts on those before it being complete.
        for step in (self.match, self.take_in, self.miss, self.conclude, self.replace_lost):
            step()
            if self.full:
                break
        return self.builder.change("listing")

    def match(self) -> None:
        machines = self.pool.machines
        for listed in self.listing.machines:
            if self.listing.group:
                machine = machines.by_provider_id.get(listed.provider_id)
            else:
                machine = machines.by_name.get(listed.name)
            if machine is None:
                if listed.state is not State.DELETING:
                    self.unknown.append(listed)
            elif listed.state is not State.DELETING or not machine.wanted:
                self.present.add(machine.name)
                if not _unchanged(machine, listed):
                    self.update(machine, listed)
                    if self.full:
                        return

    def update(self, machine: Machine, listed: Listed) -> None:
        if listed.provider_id != machine.provider_id and self.claimed(listed):
            listed = replace(listed, provider_id="")
        if self.succeeded_by(machine, listed):
            self.builder.drop(machine, Reason.LOST if machine.wanted else Reason.DELETED)
            if listed.state is not State.DELETING:
                self.builder.put(self.record(listed, inherited=True), "taken in")
        elif machine.wanted:
            self.follow(machine, listed)
        else:
            self.follow_deleting(machine, listed)

    def succeeded_by(self, machine: Machine, listed: Listed) -> bool:
        """Whether another machine has taken over the name or the id."""
        pairs = (machine.provider_id, listed.provider_id), (machine.incarnation, listed.incarnation)
        if any(ours and theirs and ours != theirs for ours, theirs in pairs):
            return True
        if not self.reuses_ids or machine.wanted or listed.state is State.DELETING:
            return False
        return machine.deleted_at is not None or group.gave_up_on(self.pool, machine, self.listing)

    def follow(self, machine: Machine, listed: Listed) -> None:
        seen = replace(self.identified(machine, listed), odd_state="")
        if listed.state is State.RUNNING and seen.provider_id:
            if seen.phase is not Phase.RUNNING:
                seen = seen.moved(Phase.RUNNING, self.now)
        elif listed.state is State.FAILED and seen.phase is not Phase.RUNNING and not seen.adopted:
            if seen.phase is not Phase.FAILED:
                seen = seen.failed(listed.error or _FAILED_SILENTLY, self.now)
                self.builder.back_off(self.spec)
        else:
            seen = replace(seen, odd_state=_odd_state(listed))
            if seen.phase is Phase.REQUESTED:
                seen = seen.moved(Phase.CREATING, self.now)
        self.builder.put(seen, seen.odd_state or seen.phase)

    def follow_deleting(self, machine: Machine, listed: Listed) -> None:
        seen = self.identified(machine, listed)
        if listed.state is State.DELETING:
            seen = replace(seen, error=None)
            if self.listing.group and seen.deleted_at is None:
                seen = replace(seen, deleted_at=self.now)
                group.use_spare(self.builder)
        elif seen.deleted_at is not None and seen.deleted_at < self.listing.begun_at:
            overdue = self.listing.begun_at - seen.since > self.spec.lost_after
            seen = replace(seen, deleted_at=None, error=_OUTLIVED_DELETE if overdue else None)
        self.builder.put(seen, "still listed")

    def identified(self, machine: Machine, listed: Listed) -> Machine:
        return replace(
            machine,
            provider_id=listed.provider_id or machine.provider_id,
            backend_name=listed.name if self.listing.group else "",
            incarnation=listed.incarnation or machine.incarnation,
            listed=True,
            missing_since=None,
        )

    def claimed(self, listed: Listed) -> bool:
        """Whether another record holds the providerID, which is then noted as a conflict."""
        if not listed.provider_id:
            return False
        holder = self.pool.machines.by_provider_id.get(listed.provider_id)
        pool = None if holder else self.owner(listed.provider_id)
        if holder or pool:
            held_by = f"machine {holder.name}" if holder else f"pool {pool}"
            self.conflicts.append(f"{listed.provider_id} belongs to {held_by}")
        return bool(holder or pool)

    def take_in(self) -> None:
        if not self.unknown:
            return
        vacancies = self.vacancies()
        room = MAX_RECORDS - len(self.pool.machines)
        for listed in self.unknown:
            if self.full:
                return
            if self.claimed(listed):
                continue
            if room <= 0 and not vacancies:
                self.conflicts.append(f"{listed.name} is past the limit of {MAX_RECORDS} records")
            elif self.was_named(listed):
                room -= 1
                self.builder.put(
                    self.record(listed).moved(Phase.DELETING, self.now), "listed again"
                )
            elif vacancies:
                self.fill(vacancies.pop(), listed)
            else:
                room -= 1
                self.builder.put(self.record(listed), "taken in")
                group.count_spare(self.builder, self.listing)

    def vacancies(self) -> list[Machine]:
        """The records whose place an unknown machine may take, the first choice last."""
        absent = [m for m in self.pool.machines if m.wanted and m.name not in self.present]
        absent.sort(key=lambda m: (m.recorded_at, m.name), reverse=True)
        missing = [m for m in absent if m.listed and m.phase is not Phase.FAILED]
        if not self.listing.group:
            return missing
        failed = [m for m in absent if m.phase is Phase.FAILED]
        return [*failed, *missing, *(m for m in absent if m.phase is Phase.REQUESTED)]

    def fill(self, vacancy: Machine, listed: Listed) -> None:
        self.present.add(vacancy.name)
        if vacancy.listed or vacancy.provider_id:
            self.builder.drop(vacancy, Reason.LOST)
            self.builder.put(self.record(listed), "taken in")
        else:
            filled = replace(
                vacancy.moved(Phase.REQUESTED, self.now),
                created_at=vacancy.created_at or self.now,
                inherited_at=self.now if self.inherits(listed) else None,
            )
            self.follow(filled, listed)

    def was_named(self, listed: Listed) -> bool:
        if self.listing.group:
            gone = self.pool.tombstones.with_provider_id(listed.provider_id, self.now)
        else:
            gone = self.pool.tombstones.with_name(listed.name, self.now)
        if gone is None or gone.reason is not Reason.DELETED or self.reuses_ids:
            return False
        return gone.provider_id in ("", listed.provider_id)

    def inherits(self, listed: Listed) -> bool:
        gone = self.pool.tombstones.with_provider_id(listed.provider_id, self.now)
        return self.reuses_ids and gone is not None

    def record(self, listed: Listed, *, inherited: bool = False) -> Machine:
        """The record of a machine that we did not ask for."""
        up = listed.provider_id and listed.state not in (State.CREATING, State.FAILED)
        inherited = self.reuses_ids and (inherited or self.inherits(listed))
        machine = Machine(
            name=self.builder.new_name() if self.listing.group else listed.name,
            phase=Phase.RUNNING if up else Phase.CREATING,
            since=self.now,
            recorded_at=self.now,
            created_at=self.now,
            adopted=True,
            inherited_at=self.now if inherited else None,
            odd_state=_odd_state(listed),
        )
        return self.identified(machine, listed)

    def miss(self) -> None:
        if len(self.present) == len(self.pool.machines):
            return
        for machine in self.pool.machines:
            if machine.name not in self.present:
                self.absent(machine)
                if self.full:
                    return

    def absent(self, machine: Machine) -> None:
        begun_at = self.listing.begun_at
        if machine.phase is Phase.DELETING:
            # A group's member is gone once it is not listed. Elsewhere a create may be under way.
            ended_at = machine.since if self.listing.group else machine.deleted_at
            if ended_at is not None and ended_at < begun_at:
                self.builder.drop(machine, Reason.DELETED)
                if machine.listed and machine.deleted_at is None:
                    group.use_spare(self.builder)
        elif machine.phase is Phase.FAILED:
            self.builder.put(replace(machine, listed=False), "no longer listed")
        elif machine.listed:
            if group.use_spare(self.builder):
                self.builder.drop(machine, Reason.LOST)
            elif machine.missing_since is None:
                self.builder.put(replace(machine, missing_since=begun_at), "missing")
        elif machine.sighting:
            pass  # its Node may hold pods, and a failed machine is deleted undrained
        elif machine.created_at is not None and begun_at - machine.created_at >= APPEARS_WITHIN:
            self.builder.put(machine.failed(_NEVER_APPEARED, self.now), "never appeared")
            self.builder.back_off(self.spec)

    def conclude(self) -> None:
        # While this pool was out of the config, another may have taken its machines in.
        for provider_id in self.pool.machines.by_provider_id if self.recheck else ():
            if other := self.owner(provider_id):
                self.conflicts.append(f"{provider_id} belongs to pool {other}")
        if not self.pool.status.listed or self.pool.status.list_error:
            self.builder.note(f"the backend lists {counted(len(self.listing.machines))}")
        self.builder.status = replace(
            self.builder.status,
            listed=True,
            list_error=None,
            list_failing_since=None,
            conflicts=tuple(sorted(self.conflicts)[:_CONFLICTS_SHOWN]),
        )
        group.observe_size(self.builder, self.spec, self.listing)

    def replace_lost(self) -> None:
        pool = self.builder.result()
        if pool.paused(self.spec) or mass_loss(pool):
            return
        surplus = pool.desired_count - pool.bounds(self.spec)[1]
        for machine in pool.machines.unsettled:
            if not machine.wanted or machine.missing_since is None or self.full:
                continue
            missing_for = self.listing.begun_at - machine.missing_since
            if missing_for > 0 and missing_for >= self.spec.lost_after:
                self.builder.drop(machine, Reason.LOST)
                if surplus <= 0:
                    self.request_after(machine)
                surplus -= 1

    def request_after(self, lost: Machine) -> None:
        """A request keeps its age until a machine comes up, or it could be replaced for ever."""
        if lost.phase is Phase.RUNNING or lost.adopted or self.listing.group:
            self.builder.request(1)
            return
        heir = Machine(self.builder.new_name(), Phase.REQUESTED, self.now, lost.recorded_at)
        if self.now - lost.recorded_at >= APPEARS_WITHIN:
            heir = heir.failed(_NEVER_STAYED, self.now)
            self.builder.back_off(self.spec)
        self.builder.put(heir, heir.phase)


def _unchanged(machine: Machine, listed: Listed) -> bool:
    """The common case, told without building anything."""
    return (
        listed.state is State.RUNNING
        and machine.phase is Phase.RUNNING
        and machine.provider_id == listed.provider_id
        and machine.incarnation == listed.incarnation
        and machine.missing_since is None
        and not machine.odd_state
        and machine.node_name == listed.name
    )


def _odd_state(listed: Listed) -> str:
    if listed.state is State.RUNNING:
        return "" if listed.provider_id else "running without a providerID"
    return "" if listed.state is State.CREATING else listed.state.value
