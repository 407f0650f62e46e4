"""Reading a VM's config, and what to change in a clone's."""

import math
import re
from collections.abc import Mapping
from typing import Any

from autoscaler_adapter.drivers import DriverError, ErrorKind, parse_quantity
from autoscaler_adapter.drivers.backends.proxmox.api import Json

MIB = 2**20
_DRIVE = re.compile(r"(ide|sata|scsi|virtio|efidisk|tpmstate)\d+")
_CLOUD_INIT = re.compile(r"[:/](vm-\d+-)?cloudinit(\.\w+)?$")
_SCSI_SLOTS = [f"scsi{number}" for number in range(30, 0, -1)]
_OTHER_SLOTS = ["ide2", "ide0", "ide1", "ide3", *(f"sata{number}" for number in range(6))]


def cpus(config: Json, node: Mapping[str, Any]) -> int:
    """Of a clone of the template that has `config`, in a pool that has `node`."""
    if "cpu" in node:
        return math.ceil(parse_quantity(node["cpu"]))
    return int(config.get("vcpus") or int(config.get("cores", 1)) * int(config.get("sockets", 1)))


def memory(config: Json, node: Mapping[str, Any]) -> int:
    """The same, in bytes."""
    if "memory" in node:
        return math.ceil(parse_quantity(node["memory"]) / MIB) * MIB
    return int(_properties(config.get("memory", 512), "current")["current"]) * MIB


def boot_disk_size(config: Json) -> int | None:
    order = _properties(config.get("boot", ""), "legacy").get("order", config.get("bootdisk", ""))
    drives = _drives(config)
    for drive in (drives[slot] for slot in str(order).split(";") if slot in drives):
        if drive.get("media") != "cdrom" and (size := drive.get("size")):
            return int(parse_quantity(size if size[-1].isdigit() else f"{size}i"))
    return None


def storages(config: Json) -> set[str]:
    volumes = (drive.get("file", "") for drive in _drives(config).values())
    return {volume.partition(":")[0] for volume in volumes if ":" in volume}


def is_set(config: Json, flag: str) -> bool:
    return str(config.get(flag, 0)) != "0"


def changes(config: Json, node: Mapping[str, Any], uuid: str, seed: str) -> Json:
    """What makes a clone a machine."""
    smbios = _properties(config.get("smbios1", ""), "") | {"uuid": uuid}
    values: Json = {
        "smbios1": ",".join(f"{key}={value}" for key, value in smbios.items()),
        _seed_slot(config, seed): f"{seed},media=cdrom",
        # A clone inherits both from its template.
        "protection": 0,
        "onboot": 0,
    }
    if "cpu" in node:
        values |= {"sockets": 1, "cores": cpus(config, node)}
        if "vcpus" in config:
            values["vcpus"] = values["cores"]
    if "memory" in node:
        values["memory"] = memory(config, node) // MIB
    if is_set(config, "balloon"):  # a kubelet cannot cope with memory that shrinks
        values["balloon"] = memory(config, node) // MIB
    return values


def _seed_slot(config: Json, seed: str) -> str:
    """Proxmox's own cloud-init drive must give way, or the guest might read that one."""
    drives = _drives(config)
    for slot, drive in drives.items():
        if drive.get("file") == seed or _CLOUD_INIT.search(drive.get("file", "")):
            return slot
    # A guest that has a SCSI disk has that driver for sure, and may have no other.
    slots = _SCSI_SLOTS if any(slot.startswith("scsi") for slot in drives) else _OTHER_SLOTS
    if free := next((slot for slot in slots if slot not in drives), None):
        return free
    cause = "the template has no free slot for a CD-ROM"
    raise DriverError(ErrorKind.INVALID, cause, "take a drive out of it")


def _drives(config: Json) -> dict[str, dict[str, str]]:
    return {key: _properties(config[key], "file") for key in config if _DRIVE.fullmatch(key)}


def _properties(text: object, default_key: str) -> dict[str, str]:
    """Proxmox writes `value,key=value`, where the first value may go without its key."""
    parts = (part.partition("=") for part in str(text).split(",") if part)
    return dict((key, value) if equals else (default_key, key) for key, equals, value in parts)
