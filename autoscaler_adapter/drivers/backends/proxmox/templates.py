"""Which hosts can get a new machine, and from which template."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from autoscaler_adapter.drivers import Description, DriverError, ErrorKind
from autoscaler_adapter.drivers.backends.proxmox import hardware
from autoscaler_adapter.drivers.backends.proxmox.api import Json
from autoscaler_adapter.drivers.backends.proxmox.inventory import Inventory
from autoscaler_adapter.drivers.backends.proxmox.settings import ProxmoxSettings
from autoscaler_adapter.drivers.backends.proxmox.survey import Surveyor

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


@dataclass(frozen=True, slots=True)
class Template:
    vmid: int
    host: str
    config: Json


@dataclass(frozen=True, slots=True)
class Sources:
    by_host: Mapping[str, Template]
    """It is never empty."""
    skipped: Mapping[str, str]
    """Why each other host gets no machine."""


async def find_sources(
    surveyor: Surveyor, inventory: Inventory, settings: ProxmoxSettings, node: Mapping[str, Any]
) -> Sources:
    templates, outages = [], []
    for vmid in settings.template:
        host = inventory.guests.get(vmid, {}).get("node", "")
        if host in inventory.unreachable or (host and inventory.hosts[host]["status"] == "offline"):
            outages.append(f"the template {vmid} is on {host}, which is unreachable")
            continue
        config = await surveyor.config(host, vmid) if host else None
        if config is None:
            cause = f"there is no VM {vmid} that the token can see"
            raise DriverError(ErrorKind.INVALID, cause, "correct driver.template")
        if not hardware.is_set(config, "template"):
            hint = f"correct driver.template, or run `qm template {vmid}` on {host}"
            raise DriverError(ErrorKind.INVALID, f"VM {vmid} is not a template", hint)
        templates.append(Template(vmid, host, config))

    choices = {
        host: _choose(host, templates, inventory, settings, node)
        for host in settings.hosts or sorted(inventory.hosts)
    }
    skipped = {host: why for host, why in choices.items() if isinstance(why, str)}
    if by_host := {host: t for host, t in choices.items() if isinstance(t, Template)}:
        return Sources(by_host, skipped)
    kind = ErrorKind.CAPACITY if outages or inventory.unreachable else ErrorKind.INVALID
    causes = outages if not templates else [*outages, *skipped.values()]
    raise DriverError(kind, f"no host can take a machine: {'; '.join(causes)}")


def _choose(
    host: str,
    templates: list[Template],
    inventory: Inventory,
    settings: ProxmoxSettings,
    node: Mapping[str, Any],
) -> Template | str:
    """The host's own template, or else one on shared storage, or else why there is none."""
    if host not in inventory.hosts:
        return f"{host} is not among the hosts ({', '.join(sorted(inventory.hosts))})"
    if host in inventory.unreachable:
        return inventory.unreachable[host]
    if "maxmem" not in inventory.hosts[host]:
        return f"{host} reports no size, as when the token lacks Sys.Audit on /nodes"
    for storage in filter(None, (settings.iso_storage, settings.storage)):
        if (host, storage) not in inventory.storages:
            return f"{host} has no storage {storage} that the token can see"

    def reaches(template: Template) -> bool:
        used = hardware.storages(template.config) | set(filter(None, [settings.storage]))
        return all(inventory.is_shared(storage, template.host, host) for storage in used)

    usable = [t for t in templates if t.host == host] or [t for t in templates if reaches(t)]
    if not usable:
        return f"{host} has no template, and a clone from another host needs shared storage"
    if (cpus := hardware.cpus(usable[0].config, node)) > inventory.hosts[host]["maxcpu"]:
        return f"{host} has fewer than {cpus} CPUs"
    return usable[0]


def described(sources: Sources, inventory: Inventory, node: Mapping[str, Any]) -> Description:
    """Where the templates differ, a pod must fit the smallest."""
    configs = [template.config for template in sources.by_host.values()]
    host, first = next(iter(sources.by_host.items()))
    arch = first.config.get("arch") or inventory.hosts[host].get("host-arch", "x86_64")
    keys = {
        "cpu": str(min(hardware.cpus(config, node) for config in configs)),
        "memory": f"{min(hardware.memory(config, node) for config in configs) // hardware.MIB}Mi",
        "arch": _ARCHITECTURES.get(arch, arch),
    }
    if disk := min(hardware.boot_disk_size(config) or 0 for config in configs):
        keys["ephemeralStorage"] = str(disk)
    warnings = [f"a host gets no machines: {why}" for why in sources.skipped.values()]
    return Description(keys, warnings=warnings)
