"""Memory that creates have chosen a host for, which that host may not show yet.

All pools of the process share the claims, since the autoscaler may grow several on the same hosts.
"""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from autoscaler_adapter.drivers.backends.libvirt.identity import Identity

_KEPT_FOR = 3600.0  # longer than any host takes to answer


@dataclass(slots=True)
class _Claim:
    uri: str
    memory: int
    ended_at: float = math.inf


_claims: dict[Identity, _Claim] = {}


@contextmanager
def claim(machine: Identity, uri: str, memory: int) -> Iterator[None]:
    for expired in [m for m, c in _claims.items() if c.ended_at < time.monotonic() - _KEPT_FOR]:
        del _claims[expired]
    held = _claims[machine] = _Claim(uri, memory)
    try:
        yield
    finally:
        held.ended_at = time.monotonic()


def claimed(uri: str, since: float) -> dict[Identity, int]:
    """The memory of each machine that a host may have left out, if it was asked at `since`."""
    return {m: c.memory for m, c in _claims.items() if c.uri == uri and c.ended_at >= since}
