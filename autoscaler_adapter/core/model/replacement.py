"""The stored state of a pool's replacements. `core/nodes/replacement/` decides their steps."""

from dataclasses import dataclass, replace
from enum import StrEnum

from autoscaler_adapter.core.model.machine import Machine
from autoscaler_adapter.core.model.spec import PoolSpec
from autoscaler_adapter.util.backoff import NO_RETRY, Retry


class Trigger(StrEnum):
    """Why a machine is replaced. Where several hold, the first counts."""

    REQUESTED = "requested"
    UNREADY = "unready"
    OUTDATED = "outdated"
    MAX_AGE = "maxAge"


class Step(StrEnum):
    LAUNCHING = "launching"  # until the successor's Node is Ready
    DRAINING = "draining"
    DELETING = "deleting"  # until the old machine is gone
    DISCARDING = "discarding"  # a failed or unneeded successor is drained and deleted


@dataclass(frozen=True, slots=True)
class Replacement:
    """A name is emptied when its record goes, since another machine may get that name."""

    machine: str
    trigger: Trigger
    step: Step
    begun_at: float
    since: float  # when the step began, or a pod last left
    successor: str = ""
    drains_first: bool = False  # maxSurge is 0, so the order is draining, launching
    pods_left: int | None = None
    blocked: str = ""

    @property
    def drained(self) -> str:
        """The machine that this step drains, if any."""
        return {Step.DRAINING: self.machine, Step.DISCARDING: self.successor}.get(self.step, "")

    def moved(self, step: Step, now: float) -> "Replacement":
        return replace(self, step=step, since=now, pods_left=None, blocked="")


@dataclass(frozen=True, slots=True)
class ReplaceStatus:
    active: tuple[Replacement, ...] = ()
    retry: Retry = NO_RETRY
    failure: str = ""  # of the last successor, until one is Ready
    launch_hash: str = ""  # the leader's, for commands that load no driver
    blocked: str = ""  # why no replacement can begin

    def of(self, name: str) -> Replacement | None:
        """The one in which that machine is the old one or the successor."""
        return next((r for r in self.active if name in (r.machine, r.successor)), None)

    def without(self, name: str) -> "ReplaceStatus":
        """After that machine's record has gone."""
        active = (
            replace(
                r,
                machine="" if r.machine == name else r.machine,
                successor="" if r.successor == name else r.successor,
            )
            for r in self.active
        )
        return replace(self, active=tuple(active))


def is_outdated(machine: Machine, spec: PoolSpec) -> bool:
    return launched_otherwise(machine, spec.launch_hash)


def launched_otherwise(machine: Machine, launch_hash: str) -> bool:
    """A group launches from a template of its own, so only its driver can tell."""
    if machine.backend_name or not machine.listed:
        return machine.outdated
    return comparable(machine.launch_hash, launch_hash) and machine.launch_hash != launch_hash


def comparable(one: str, other: str) -> bool:
    """Whether two launch hashes are of the same version."""
    return bool(one) and one.partition(":")[0] == other.partition(":")[0]
