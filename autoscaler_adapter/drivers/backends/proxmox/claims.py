"""The VMID and the memory that creates have chosen, which Proxmox may not show yet.

All pools of the process share the claims, since the autoscaler may grow several on the same hosts.
"""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from autoscaler_adapter.drivers.backends.proxmox.identity import Identity

_KEPT_FOR = 3600.0  # longer than any inventory takes


@dataclass(slots=True, eq=False)
class Claim:
    endpoint: str
    machine: Identity
    host: str
    memory: int
    ended_at: float = math.inf


_claims: list[Claim] = []


@contextmanager
def holding(claim: Claim) -> Iterator[None]:
    _claims[:] = [*(c for c in _claims if c.ended_at > time.monotonic() - _KEPT_FOR), claim]
    try:
        yield
    finally:
        claim.ended_at = time.monotonic()


def claimed(endpoint: str, since: float) -> list[Claim]:
    """Those that an inventory may have left out, if it was begun at `since`."""
    return [claim for claim in _claims if claim.endpoint == endpoint and claim.ended_at >= since]
