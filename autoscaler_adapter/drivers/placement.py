"""Choosing the hypervisor host for a new machine."""

from collections.abc import Sequence
from dataclasses import dataclass

from autoscaler_adapter.core.model.errors import ErrorKind
from autoscaler_adapter.drivers.contract import DriverError


@dataclass(frozen=True, slots=True, kw_only=True)
class Host:
    """A host that could take a machine."""

    name: str
    machines: int
    """How many of this pool's machines it has."""
    free_memory: int
    """Bytes that no guest has been promised."""


def place(hosts: Sequence[Host], memory: int) -> Host:
    """The host with the fewest of the pool's machines, then the most free memory, then the first.

    Spreading comes first, so that a host that fails takes few nodes with it. If no host has
    `memory` bytes free, this raises a `capacity` error.
    """
    if with_room := [host for host in hosts if host.free_memory >= memory]:
        return min(with_room, key=lambda host: (host.machines, -host.free_memory))
    cause = f"no host has {memory >> 20} MiB of memory free"
    if best := max(hosts, key=lambda host: host.free_memory, default=None):
        cause += f" (the most is {max(best.free_memory, 0) >> 20} MiB, on {best.name})"
    raise DriverError(ErrorKind.CAPACITY, cause, "add a host, or lower the pool's max")
