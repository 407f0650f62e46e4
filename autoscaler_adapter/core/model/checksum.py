"""The checksums that are stored with a pool. Their format is public, and versioned."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass

from autoscaler_adapter.core.model.machine import Machine


@dataclass(frozen=True, slots=True)
class Checksums:
    """The count and the checksums of a pool's machines."""

    desired_count: int
    ds_checksum: str  # desired state: every phase but deleting
    cs_checksum: str  # current state: running and deleting
    digest: str  # names, phases and providerIDs; history leaves it empty


def checksum(sorted_names: Sequence[str]) -> str:
    text = json.dumps({"count": len(sorted_names), "machines": sorted_names}, separators=(",", ":"))
    return "v1:" + hashlib.sha256(text.encode()).hexdigest()


def fingerprint(machine: Machine) -> int:
    """A machine's share of the digest. Shares are XORed, so a write hashes only what it changes."""
    text = f"{machine.name}\0{machine.phase}\0{machine.provider_id}"
    return int.from_bytes(hashlib.sha256(text.encode()).digest())
