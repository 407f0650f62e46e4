"""What a Proxmox cluster holds, and what that means for a listing."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from autoscaler_adapter.drivers import Listed, State
from autoscaler_adapter.drivers.backends.proxmox.api import Json
from autoscaler_adapter.drivers.backends.proxmox.hardware import is_set
from autoscaler_adapter.drivers.backends.proxmox.identity import Identity, Seed

NAMELESS = "is being cloned or destroyed"


@dataclass(frozen=True, slots=True)
class Vm:
    """A VM that has the pool's mark."""

    machine: Identity
    host: str
    running: bool
    config: Json

    @property
    def path(self) -> str:
        return f"nodes/{self.host}/qemu/{self.machine.vmid}"

    @property
    def finished(self) -> bool:
        """It starts with its host, which is what the last step of a create sets."""
        return self.machine.is_configured(self.config) and is_set(self.config, "onboot")

    @property
    def progress(self) -> tuple[bool, bool, int]:
        """Orders the copies of one machine, which two leaders at once can leave."""
        return self.running, self.finished, self.machine.vmid

    def __str__(self) -> str:
        return f"VM {self.machine.vmid} on {self.host}"


@dataclass(frozen=True, slots=True, kw_only=True)
class Inventory:
    hosts: Mapping[str, Json]
    unreachable: Mapping[str, str]
    """Why each host that did not answer is unreachable."""
    guests: Mapping[int, Json]
    """Everybody's VMs and containers, each with its `node`."""
    storages: Mapping[tuple[str, str], Json]
    """By host and name."""
    taken: Collection[int]
    """The VMIDs of everybody's guests and seeds."""
    seeds: Sequence[Seed]
    """The pool's own."""
    vms: Sequence[Vm]
    unclear: Mapping[int, str]
    """The VMs that may or may not be ours, each with the reason."""

    def vms_of(self, name: str) -> list[Vm]:
        """The one that got furthest comes first."""
        copies = (vm for vm in self.vms if vm.machine.name == name)
        return sorted(copies, key=lambda vm: vm.progress, reverse=True)

    def seeds_of(self, name: str) -> list[Seed]:
        return [seed for seed in self.seeds if seed.name == name]

    def unclear_vmid(self, name: str) -> int | None:
        return next((s.vmid for s in self.seeds_of(name) if s.vmid in self.unclear), None)

    def is_shared(self, storage: str, *hosts: str) -> bool:
        return all(is_set(self.storages.get((host, storage), {}), "shared") for host in hosts)

    def listing(self, id_form: str, being_created: Collection[str]) -> list[Listed]:
        """Every machine of which anything exists, so that whatever a crash left can be deleted."""
        names = {vm.machine.name for vm in self.vms} | {seed.name for seed in self.seeds}
        return [self.listed(name, id_form, name in being_created) for name in sorted(names)]

    def listed(self, name: str, id_form: str, being_created: bool = False) -> Listed:
        vm = next(iter(self.vms_of(name)), None)
        if vm and (vm.running or vm.finished):
            provider_id, uuid = vm.machine.provider_id(id_form, vm.config), vm.machine.uuid
            state = State.RUNNING if vm.running else State.STOPPED
            return Listed(name, state, provider_id, incarnation="" if uuid in provider_id else uuid)
        # There is no providerID yet, since a lost race for the VMID would change it.
        vmid = self.unclear_vmid(name)
        if vm or being_created or (vmid and self.unclear[vmid] == NAMELESS):
            return Listed(name, State.CREATING)
        why = f"VM {vmid} {self.unclear[vmid]}" if vmid else "only its seed exists"
        return Listed(name, State.UNKNOWN, backend_state=why)
