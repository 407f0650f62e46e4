"""The steps that the driver takes on one host. Each write is one virsh command."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath
from xml.etree.ElementTree import fromstring

from autoscaler_adapter.drivers import DriverError, ErrorKind
from autoscaler_adapter.drivers.backends.libvirt.definitions import (
    Image,
    Platform,
    storage_pool_of,
    volume_xml,
)
from autoscaler_adapter.drivers.backends.libvirt.identity import Identity
from autoscaler_adapter.drivers.backends.libvirt.inventory import (
    Inventory,
    parse_inventory,
    parse_volumes,
)
from autoscaler_adapter.drivers.backends.libvirt.virsh import Virsh, as_file

_WITH_ITS_STATE = ("--nvram", "--managed-save", "--snapshots-metadata", "--checkpoints-metadata")


@dataclass(frozen=True, slots=True)
class Volume:
    storage_pool: str
    name: str


@dataclass(frozen=True, slots=True)
class Hypervisor:
    virsh: Virsh
    storage_pool: str

    @property
    def uri(self) -> str:
        return self.virsh.uri

    async def inventory(self) -> Inventory:
        return parse_inventory(*await self.virsh.read(*self._inventory_commands()))

    async def inventory_and_memory(self) -> tuple[Inventory, int]:
        """With each guest's memory, and the host's own, in bytes."""
        commands = self._inventory_commands("--balloon")
        node, *outputs = await self.virsh.read(["nodeinfo"], *commands)
        [kibibytes] = re.findall(r"^Memory size: +(\d+) KiB", node, re.MULTILINE)
        return parse_inventory(*outputs), int(kibibytes) * 1024

    def _inventory_commands(self, *stats: str) -> list[list[str]]:
        # The reverse of a create's order, so that a step is never seen without those before it.
        return [
            ["vol-list", "--pool", self.storage_pool],
            ["list", "--all", "--autostart", "--uuid"],
            ["domstats", "--nowait", "--state", *stats],
            ["list", "--all", "--uuid", "--name"],
        ]

    async def platform(self, image: str, arch: str) -> Platform:
        try:
            capabilities, volume = await self.virsh.read(
                ["capabilities"], ["vol-dumpxml", "--pool", self.storage_pool, "--vol", image]
            )
        except DriverError as error:
            if "volume not found" not in error.fault.message.lower():
                raise
            cause = f"{self.uri} has no volume {image} in the storage pool {self.storage_pool}"
            hint = f"copy the image there, then run `virsh pool-refresh {self.storage_pool}`"
            raise DriverError(ErrorKind.INVALID, cause, hint) from None
        return parse_platform(self.uri, capabilities, volume, arch)

    async def volumes_of(self, machine: Identity, inventory: Inventory) -> list[Volume]:
        """Also those in the storage pool that was configured when its guest was defined."""
        held = {self.storage_pool: inventory.volumes}
        if machine.uuid in inventory.guests:
            earlier = storage_pool_of(await self.virsh.run("dumpxml", "--domain", machine.uuid))
            if earlier and earlier not in held:
                held[earlier] = parse_volumes(await self.virsh.run("vol-list", "--pool", earlier))
        own = (machine.seed, machine.disk)
        return [Volume(pool, name) for pool, names in held.items() for name in own if name in names]

    async def define(self, xml: bytes) -> None:
        with as_file(xml) as path:
            await self.virsh.run("define", "--file", path)

    async def create_volume(self, name: str, capacity: int, backing: Image | None = None) -> None:
        with as_file(volume_xml(name, capacity, backing)) as path:
            await self.virsh.run("vol-create", "--pool", self.storage_pool, "--file", path)

    async def upload(self, name: str, content: bytes) -> None:
        with as_file(content) as path:
            pool = self.storage_pool
            await self.virsh.run("vol-upload", "--pool", pool, "--vol", name, "--file", path)

    async def start(self, machine: Identity) -> None:
        await self.virsh.run("start", "--domain", machine.uuid)

    async def autostart(self, machine: Identity) -> None:
        await self.virsh.run("autostart", "--domain", machine.uuid)

    async def power_off(self, machine: Identity) -> None:
        await self.virsh.run("destroy", "--domain", machine.uuid)

    async def delete_volume(self, volume: Volume) -> None:
        await self.virsh.run("vol-delete", "--pool", volume.storage_pool, "--vol", volume.name)

    async def undefine(self, machine: Identity) -> None:
        await self.virsh.run("undefine", "--domain", machine.uuid, *_WITH_ITS_STATE)


def parse_platform(uri: str, capabilities: str, volume: str, arch: str) -> Platform:
    """From the output of `capabilities`, and of `vol-dumpxml` for the image."""
    domains = fromstring(capabilities).findall(f"guest/arch[@name='{arch}']/domain")
    if not domains:
        hint = "install QEMU for it there, or correct node.arch"
        raise DriverError(ErrorKind.INVALID, f"{uri} cannot run {arch} guests", hint)
    image = fromstring(volume)
    formats = [element.get("type", "") for element in image.findall("target/format")]
    if image.get("type") != "file" or formats not in (["qcow2"], ["raw"]):
        cause = f"{uri}: the image {image.findtext('name')} is not a qcow2 or raw file"
        hint = "use a disk image, in a storage pool of the type dir, fs or netfs"
        raise DriverError(ErrorKind.INVALID, cause, hint)
    path = PurePosixPath(image.findtext("target/path", ""))
    kvm = any(domain.get("type") == "kvm" for domain in domains)
    return Platform(uri, kvm, Image(path, formats[0], int(image.findtext("capacity", "0"))))
