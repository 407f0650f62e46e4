"""Listings of a pool whose backend makes machines under our names."""

from autoscaler_adapter.core.model.errors import ErrorKind, Fault
from autoscaler_adapter.core.model.listing import Listed
from autoscaler_adapter.core.model.machine import Machine, Phase, Reason
from autoscaler_adapter.core.sync import follow
from autoscaler_adapter.core.sync.observation import APPEARS_WITHIN, Observation

_NEVER_STAYED = Fault(ErrorKind.TRANSIENT, "each machine made for it vanished before it came up")


class MachineObservation(Observation):
    def record_of(self, listed: Listed) -> Machine | None:
        return self.pool.machines.by_name.get(listed.name)

    def new_record(self, listed: Listed) -> Machine:
        return follow.adopted(listed.name, listed, self.now)

    def was_deleted(self, listed: Listed) -> bool:
        past = self.pool.tombstones.with_name(listed.name, self.now)
        same = past is not None and past.provider_id in ("", listed.provider_id)
        return past is not None and same and past.reason is Reason.DELETED

    def vacancies(self, absent: list[Machine]) -> list[Machine]:
        return [m for m in absent if m.listed and m.phase is not Phase.FAILED]

    def absent_while_deleting(self, machine: Machine) -> None:
        # Until a delete has succeeded, a create may still be on its way.
        if machine.deleted_at is not None and machine.deleted_at < self.listing.begun_at:
            self.builder.drop(machine, Reason.DELETED)

    def conclude(self) -> None:
        super().conclude()
        self.builder.update(group=None)  # its driver may have been a group driver before

    def request_replacement(self, lost: Machine) -> None:
        """A request keeps its age until a machine comes up, or it could be replaced for ever."""
        if lost.phase is Phase.RUNNING or lost.adopted:
            self.builder.request(1)
            return
        successor = Machine(self.builder.new_name(), Phase.REQUESTED, self.now, lost.recorded_at)
        if self.now - lost.recorded_at >= APPEARS_WITHIN:
            self.builder.fail(successor, _NEVER_STAYED, self.spec)
        else:
            self.builder.put(successor, "requested")
