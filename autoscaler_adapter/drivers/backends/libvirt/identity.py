"""How the driver knows its own guests and volumes.

A machine's UUID is derived from its cluster, its pool and its name. The guest is defined with that
UUID, and each volume has it in its name, so nothing ever exists unmarked. A copy made by
virt-clone gets another UUID, and is a stranger.
"""

import re
from dataclasses import dataclass
from uuid import UUID, uuid5

# Changing this, or the volumes' names, would disown every existing machine.
_NAMESPACE = UUID("8c1f6a52-3d0b-4e7c-9a41-5be2d7f06c93")
_VOLUME = re.compile(r"(.+)-[0-9a-f-]{36}(\.qcow2|-seed\.iso)")


@dataclass(frozen=True, slots=True)
class Identity:
    cluster: str
    pool: str
    name: str

    @property
    def uuid(self) -> str:
        return str(uuid5(_NAMESPACE, f"{self.cluster}/{self.pool}/{self.name}"))

    @property
    def provider_id(self) -> str:
        return f"libvirt://{self.uuid}"

    @property
    def mac(self) -> str:
        """40 bits of the UUID. The 24 that libvirt would draw can collide in a large network."""
        return f"52:{UUID(self.uuid).bytes[-5:].hex(':')}"

    @property
    def disk(self) -> str:
        return f"{self.name}-{self.uuid}.qcow2"

    @property
    def seed(self) -> str:
        return f"{self.name}-{self.uuid}-seed.iso"


def volume_owner(cluster: str, pool: str, volume: str) -> Identity | None:
    """The pool's machine that a volume belongs to, if any."""
    if not (match := _VOLUME.fullmatch(volume)):
        return None
    machine = Identity(cluster, pool, match[1])
    return machine if volume in (machine.disk, machine.seed) else None
