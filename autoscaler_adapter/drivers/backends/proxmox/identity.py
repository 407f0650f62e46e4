"""How the driver knows its own VMs and seeds.

A machine's UUID is derived from its cluster, its pool, its name and its VMID. The seed has it in
its file name, the clone in its notes, and the configured VM in its SMBIOS data too. So whoever gets
the VMID next is a stranger, and so is a copy of the machine under another VMID.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from uuid import UUID, uuid5

from autoscaler_adapter.drivers.backends.proxmox.api import Json

# Changing this, or the seeds' names, would disown every existing machine.
_NAMESPACE = UUID("e04b7d19-6a3c-4f58-8b27-91c5d2a6f3e0")
_SEED = re.compile(r"[^:]+:iso/([\w.-]+)_([0-9]+)_([0-9a-f-]{36})\.iso", re.ASCII)
_PROVIDER_ID = re.compile(r"^providerID: (\S+)", re.MULTILINE)


@dataclass(frozen=True, slots=True)
class Seed:
    """The seed of a machine of any pool. It says which VMID that machine has, or means to get."""

    host: str
    volume: str
    name: str
    vmid: int
    uuid: str

    @classmethod
    def parse(cls, host: str, volume: str) -> "Seed | None":
        match = _SEED.fullmatch(volume)
        return cls(host, volume, match[1], int(match[2]), match[3]) if match else None


@dataclass(frozen=True, slots=True)
class Identity:
    cluster: str
    pool: str
    name: str
    vmid: int

    @property
    def uuid(self) -> str:
        return str(uuid5(_NAMESPACE, f"{self.cluster}/{self.pool}/{self.name}/{self.vmid}"))

    @property
    def seed(self) -> str:
        return f"{self.name}_{self.vmid}_{self.uuid}.iso"

    def provider_id(self, form: str, config: Json | None = None) -> str:
        """A VM keeps the one in its notes, since its Node cannot follow a change of `form`."""
        noted = _PROVIDER_ID.search((config or {}).get("description", ""))
        return noted[1] if noted else form.format(uuid=self.uuid, vmid=self.vmid, name=self.name)

    def notes(self, form: str) -> str:
        return (
            f"autoscaler-adapter made this VM for the pool {self.pool} of the cluster "
            f"{self.cluster}, and will delete it. Keep these lines.\n\n"
            f"UUID: {self.uuid}\n\nproviderID: {self.provider_id(form)}"
        )

    def marks(self, config: Json) -> bool:
        return self.is_configured(config) or f"UUID: {self.uuid}" in config.get("description", "")

    def is_configured(self, config: Json) -> bool:
        return self.uuid in config.get("smbios1", "")


@dataclass(frozen=True, slots=True)
class Owner:
    cluster: str
    pool: str

    def machine(self, name: str, vmid: int) -> Identity:
        return Identity(self.cluster, self.pool, name, vmid)

    def owns(self, seed: Seed) -> bool:
        return self.machine(seed.name, seed.vmid).uuid == seed.uuid

    def recognise(self, vmid: int, config: Json, seeds: Iterable[Seed]) -> Identity | None:
        """The machine that this VM is, if any. Its seed still has its name if it was renamed."""
        names = [config.get("name", ""), *(seed.name for seed in seeds if seed.vmid == vmid)]
        return next((m for name in names if (m := self.machine(name, vmid)).marks(config)), None)

    def vmids_for(self, name: str, vmids: range) -> Iterator[int]:
        """All of them, from one that the name picks.

        Two attempts at one machine thus ask for the same VMID, which only one can get. Different
        machines seldom do, and a freed VMID is not used again at once.
        """
        start = UUID(self.machine(name, 0).uuid).int % len(vmids)
        yield from vmids[start:]
        yield from vmids[:start]
