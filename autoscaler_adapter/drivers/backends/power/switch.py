"""What Redfish and commands have in common."""

from enum import Enum, StrEnum, auto
from typing import Protocol

from autoscaler_adapter.drivers import DriverError, ErrorKind


class Power(StrEnum):
    """Under Redfish's names."""

    ON = "On"
    OFF = "Off"
    POWERING_ON = "PoweringOn"
    POWERING_OFF = "PoweringOff"
    PAUSED = "Paused"


class Action(Enum):
    ON = auto()
    SHUT_DOWN = auto()
    FORCE_OFF = auto()


class NoAnswerError(DriverError):
    """The request may have taken effect. Any other `DriverError` of a switch is a refusal."""

    def __init__(self, cause: str) -> None:
        super().__init__(ErrorKind.TRANSIENT, cause)


class Switch(Protocol):
    async def read(self) -> Power: ...

    async def send(self, action: Action) -> None:
        """It follows a `read`. That it returns does not prove that the power changes."""
