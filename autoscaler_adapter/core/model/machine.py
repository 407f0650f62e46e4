"""A machine record: one unit of capacity. Its phases and their transitions are all here."""

from dataclasses import dataclass, replace
from enum import StrEnum

from autoscaler_adapter.core.model.errors import Fault

_PENDING = "pending://"


class Phase(StrEnum):
    REQUESTED = "requested"  # wanted; the backend has not listed it
    CREATING = "creating"  # listed, not up yet
    RUNNING = "running"  # has been up
    FAILED = "failed"  # we asked for it, and it never came up
    DELETING = "deleting"  # its deletion was requested, and it has not been seen gone


TRANSITIONS = {
    Phase.REQUESTED: {Phase.CREATING, Phase.RUNNING, Phase.FAILED, Phase.DELETING},
    Phase.CREATING: {Phase.RUNNING, Phase.FAILED, Phase.DELETING},
    # It may come up after all, and a group may launch a member for it later.
    Phase.FAILED: {Phase.REQUESTED, Phase.RUNNING, Phase.DELETING},
    # Never to FAILED, since the autoscaler deletes a failed machine without draining it.
    Phase.RUNNING: {Phase.DELETING},
    Phase.DELETING: set(),
}
"""A record starts as REQUESTED, or as CREATING or RUNNING if it is adopted. It ends in a
`Tombstone`: deleted from DELETING, cancelled before it is listed, or lost after."""


@dataclass(frozen=True, slots=True)
class Sighting:
    """A Node with a machine's name, but another providerID."""

    provider_id: str
    at: float


@dataclass(frozen=True, slots=True)
class Machine:
    name: str
    phase: Phase
    since: float
    recorded_at: float
    provider_id: str = ""
    backend_name: str = ""  # set in group pools, where the backend names machines
    incarnation: str = ""  # tells apart the holders of a reused id
    inherited_at: float | None = None  # when it got an id that another machine had
    listed: bool = False
    adopted: bool = False
    created_at: float | None = None  # when its create succeeded, or the group's size covered it
    deleted_at: float | None = None  # when the backend accepted its delete
    missing_since: float | None = None
    odd_state: str = ""  # what the backend lists it as, if that is neither up nor on its way
    error: Fault | None = None
    sighting: Sighting | None = None
    unregistered: bool = False  # it runs, and has no Node

    @property
    def wanted(self) -> bool:
        return self.phase is not Phase.DELETING

    @property
    def exists(self) -> bool:
        return self.phase in (Phase.RUNNING, Phase.DELETING)

    @property
    def node_name(self) -> str:
        return self.backend_name or self.name

    @property
    def settled(self) -> bool:
        """Whether it runs, with nothing left to do or to report."""
        return (
            self.phase is Phase.RUNNING
            and self.created_at is not None
            and self.missing_since is None
            and not (self.error or self.odd_state or self.sighting or self.unregistered)
        )

    def moved(self, phase: Phase, now: float, error: Fault | None = None) -> "Machine":
        if phase is not self.phase and phase not in TRANSITIONS[self.phase]:
            raise AssertionError(f"{self.name} cannot go from {self.phase} to {phase}")
        return replace(self, phase=phase, since=now, error=error)

    def with_error(self, fault: Fault) -> "Machine":
        return replace(self, error=fault.replacing(self.error))


class Reason(StrEnum):
    """Why a machine is gone."""

    DELETED = "named"
    CANCELLED = "cancelled"
    LOST = "lost"


@dataclass(frozen=True, slots=True)
class Tombstone:
    """What is remembered of a machine after its record has gone."""

    name: str
    reason: Reason
    at: float
    provider_id: str = ""
    backend_name: str = ""


def instance_id(pool: str, machine: Machine) -> str:
    """The id that the autoscaler knows a machine by."""
    return machine.provider_id or f"{_PENDING}{pool}/{machine.name}"


def parse_pending_id(text: str) -> tuple[str, str] | None:
    """The pool and the machine name in a pending id."""
    if not text.startswith(_PENDING):
        return None
    pool, _, name = text.removeprefix(_PENDING).partition("/")
    return pool, name
