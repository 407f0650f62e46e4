"""Listings of a pool whose backend owns a size, and names its members itself."""

from dataclasses import replace

from autoscaler_adapter.core.model.listing import Listed, State
from autoscaler_adapter.core.model.machine import Machine, Phase, Reason
from autoscaler_adapter.core.sync import follow, group_size
from autoscaler_adapter.core.sync.observation import Observation


class GroupObservation(Observation):
    def __post_init__(self) -> None:
        super().__post_init__()
        assert self.listing.group
        self.group = self.listing.group

    def record_of(self, listed: Listed) -> Machine | None:
        return self.pool.machines.by_provider_id.get(listed.provider_id)

    def new_record(self, listed: Listed) -> Machine:
        machine = follow.adopted(self.builder.new_name(), listed, self.now)
        return replace(machine, inherited_at=self._inherited_at(listed))

    def was_deleted(self, listed: Listed) -> bool:
        past = self.pool.tombstones.with_provider_id(listed.provider_id, self.now)
        return past is not None and past.reason is Reason.DELETED and not self.group.reuses_ids

    def vacancies(self, absent: list[Machine]) -> list[Machine]:
        failed = [m for m in absent if m.phase is Phase.FAILED]
        missing = [m for m in absent if m.listed and m.phase is not Phase.FAILED]
        return [*failed, *missing, *(m for m in absent if m.phase is Phase.REQUESTED)]

    def is_another_machine(self, machine: Machine, listed: Listed) -> bool:
        if super().is_another_machine(machine, listed):
            return True
        if not self.group.reuses_ids or machine.wanted or listed.state is State.DELETING:
            return False
        # Its removal may have worked, so the member that is listed now may be a new one.
        write = self.pool.status.group.pending if self.pool.status.group else None
        expired = write and machine.name in write.machines and write.expired(self.listing.begun_at)
        return machine.deleted_at is not None or bool(expired)

    def follow_deleting(self, machine: Machine, listed: Listed) -> None:
        if listed.state is State.DELETING and machine.deleted_at is None:
            machine = replace(machine, deleted_at=self.now)
            self._end_surge()
        super().follow_deleting(machine, listed)

    def fill(self, vacancy: Machine, listed: Listed) -> None:
        if vacancy.listed or vacancy.provider_id:
            super().fill(vacancy, listed)
            return
        filled = replace(
            vacancy.moved(Phase.REQUESTED, self.now),
            created_at=vacancy.created_at or self.now,
            inherited_at=self._inherited_at(listed),
        )
        follow.wanted(self.builder, self.spec, filled, listed)

    def add(self, listed: Listed) -> None:
        """A member beyond the expected size is surge: it replaces one that is about to go."""
        super().add(listed)
        if known := self.builder.status.group:
            size = self.group.size
            expected = size == known.size or (known.pending and size == known.pending.size)
            if expected and size < group_size.present(self.group) - known.surge:
                self.builder.update(group=replace(known, surge=known.surge + 1))

    def absent_while_deleting(self, machine: Machine) -> None:
        if machine.since < self.listing.begun_at:
            self.builder.drop(machine, Reason.DELETED)
            if machine.listed and machine.deleted_at is None:
                self._end_surge()

    def vanished(self, machine: Machine) -> None:
        if self._end_surge():
            self.builder.drop(machine, Reason.LOST)
        else:
            super().vanished(machine)

    def conclude(self) -> None:
        super().conclude()
        group_size.observe_size(self.builder, self.spec, self.group, self.listing.begun_at)

    def _end_surge(self) -> bool:
        """A member has left. Returns whether a surge member was there to take its place."""
        known = self.builder.status.group
        if known is None or known.surge == 0:
            return False
        self.builder.update(group=replace(known, surge=known.surge - 1))
        return True

    def _inherited_at(self, listed: Listed) -> float | None:
        earlier = self.pool.tombstones.with_provider_id(listed.provider_id, self.now)
        return self.now if self.group.reuses_ids and (earlier or self.record_of(listed)) else None
