"""The steps that compare a pool's records with a listing, for both kinds of pool."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from autoscaler_adapter.core.model.change import ChangeBuilder
from autoscaler_adapter.core.model.errors import ErrorKind, Fault
from autoscaler_adapter.core.model.health import mass_loss
from autoscaler_adapter.core.model.limits import MAX_RECORDS
from autoscaler_adapter.core.model.listing import Listed, Listing, State
from autoscaler_adapter.core.model.machine import Machine, Phase, Reason
from autoscaler_adapter.core.model.pool import Change
from autoscaler_adapter.core.model.spec import PoolSpec
from autoscaler_adapter.core.sync import follow
from autoscaler_adapter.util.text import counted

# The autoscaler gives up after 15 minutes, and from 1.35 backs off only if we failed it first.
APPEARS_WITHIN = 14 * 60.0
_CONFLICTS_SHOWN = 3
_NEVER_APPEARED = Fault(ErrorKind.TRANSIENT, "the backend has not listed it after 14 minutes")

Owner = Callable[[str], str | None]
"""The other configured pool that holds a providerID, if there is one."""


@dataclass
class Observation(ABC):
    builder: ChangeBuilder
    spec: PoolSpec
    listing: Listing
    owner: Owner
    limit: int
    recheck: bool
    present: set[str] = field(default_factory=set)  # names of the records that are listed
    unknown: list[Listed] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.pool, self.now = self.builder.pool, self.builder.now

    @abstractmethod
    def record_of(self, listed: Listed) -> Machine | None: ...

    @abstractmethod
    def new_record(self, listed: Listed) -> Machine:
        """The record of a machine that we did not ask for."""

    @abstractmethod
    def was_deleted(self, listed: Listed) -> bool:
        """Whether this is a machine that we have already deleted once."""

    @abstractmethod
    def vacancies(self, absent: list[Machine]) -> list[Machine]:
        """The absent records whose place an unknown machine may take, the first choice last."""

    @abstractmethod
    def absent_while_deleting(self, machine: Machine) -> None: ...

    @property
    def full(self) -> bool:
        return self.builder.touched >= self.limit

    def run(self) -> Change | None:
        # Each step counts on those before it being complete.
        for step in (self.match, self.adopt, self.find_absent, self.conclude, self.replace_lost):
            step()
            if self.full:
                break
        return self.builder.change("listing")

    def match(self) -> None:
        for listed in self.listing.machines:
            machine = self.record_of(listed)
            if machine is None:
                if listed.state is not State.DELETING:
                    self.unknown.append(listed)
            elif listed.state is not State.DELETING or not machine.wanted:
                self.present.add(machine.name)
                if not follow.unchanged(machine, listed):
                    self.update(machine, listed)
                    if self.full:
                        return

    def update(self, machine: Machine, listed: Listed) -> None:
        if listed.provider_id != machine.provider_id and self.claimed(listed):
            listed = replace(listed, provider_id="")
        if self.is_another_machine(machine, listed):
            self.builder.drop(machine, Reason.LOST if machine.wanted else Reason.DELETED)
            if listed.state is not State.DELETING:
                self.builder.put(self.new_record(listed), "adopted")
        elif machine.wanted:
            follow.wanted(self.builder, self.spec, machine, listed)
        else:
            self.follow_deleting(machine, listed)

    def is_another_machine(self, machine: Machine, listed: Listed) -> bool:
        """Whether a new machine has the record's name or id."""
        pairs = (machine.provider_id, listed.provider_id), (machine.incarnation, listed.incarnation)
        return any(ours and theirs and ours != theirs for ours, theirs in pairs)

    def follow_deleting(self, machine: Machine, listed: Listed) -> None:
        follow.deleting(self.builder, self.spec, machine, listed, self.listing.begun_at)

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

    def adopt(self) -> None:
        if not self.unknown:
            return
        absent = [m for m in self.pool.machines if m.wanted and m.name not in self.present]
        absent.sort(key=lambda m: (m.recorded_at, m.name), reverse=True)
        vacancies, room = self.vacancies(absent), MAX_RECORDS - len(self.pool.machines)
        for listed in self.unknown:
            if self.full:
                return
            if self.claimed(listed):
                continue
            if room <= 0 and not vacancies:
                self.conflicts.append(f"{listed.name} is past the limit of {MAX_RECORDS} records")
            elif self.was_deleted(listed):
                room -= 1
                again = self.new_record(listed).moved(Phase.DELETING, self.now)
                self.builder.put(again, "listed again")
            elif vacancies:
                self.present.add(vacancies[-1].name)
                self.fill(vacancies.pop(), listed)
            else:
                room -= 1
                self.add(listed)

    def fill(self, vacancy: Machine, listed: Listed) -> None:
        self.builder.drop(vacancy, Reason.LOST)
        self.builder.put(self.new_record(listed), "adopted")

    def add(self, listed: Listed) -> None:
        self.builder.put(self.new_record(listed), "adopted")

    def find_absent(self) -> None:
        if len(self.present) == len(self.pool.machines):
            return
        for machine in self.pool.machines:
            if machine.name not in self.present:
                self.absent(machine)
                if self.full:
                    return

    def absent(self, machine: Machine) -> None:
        if machine.phase is Phase.DELETING:
            self.absent_while_deleting(machine)
        elif machine.phase is Phase.FAILED:
            self.builder.put(replace(machine, listed=False), "no longer listed")
        elif machine.listed:
            self.vanished(machine)
        elif machine.sighting or machine.created_at is None:
            pass  # a sighted Node may hold pods, and a failed machine is deleted undrained
        elif self.listing.begun_at - machine.created_at >= APPEARS_WITHIN:
            self.builder.fail(machine, _NEVER_APPEARED, self.spec)

    def vanished(self, machine: Machine) -> None:
        if machine.missing_since is None:
            self.builder.put(replace(machine, missing_since=self.listing.begun_at), "missing")

    def conclude(self) -> None:
        status = self.pool.status
        # While this pool was out of the config, another may have adopted its machines.
        if self.recheck or status.conflicts:
            for provider_id in self.pool.machines.by_provider_id:
                if other := self.owner(provider_id):
                    self.conflicts.append(f"{provider_id} belongs to pool {other}")
        if not status.listed or status.list_error:
            self.builder.note(f"the backend lists {counted(len(self.listing.machines))}")
        shown = tuple(sorted(self.conflicts)[:_CONFLICTS_SHOWN])
        self.builder.update(listed=True, list_error=None, list_failing_since=None, conflicts=shown)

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
                    self.request_replacement(machine)
                surplus -= 1

    def request_replacement(self, lost: Machine) -> None:
        self.builder.request(1)
