"""From the names in a pool's settings to what they mean in the project."""

import re

from autoscaler_adapter.drivers import DriverError, ErrorKind
from autoscaler_adapter.drivers.backends.hetzner.errors import ApiError
from autoscaler_adapter.drivers.backends.hetzner.project import Json, Project

_SELECTOR = re.compile(r"[=!,(]")  # no image's name has one of these


async def find(project: Project, kind: str, name_or_id: str) -> Json:
    """`kind` is spelled as in the API, such as `server_type`."""
    if name_or_id.isdecimal():
        try:
            found: list[Json] = [(await project.look_up(f"/{kind}s/{int(name_or_id)}"))[kind]]
        except ApiError as error:
            if error.code != "not_found":
                raise
            found = []
    else:
        found = (await project.look_up(f"/{kind}s", name=name_or_id))[f"{kind}s"]
    if not found:
        message = f"the Hetzner project has no {kind.replace('_', ' ')} {name_or_id!r}"
        hint = f"see `hcloud {kind.replace('_', '-')} list`"
        raise DriverError(ErrorKind.INVALID, message, hint)
    return found[0]


async def id_of(project: Project, kind: str, name_or_id: str) -> int:
    if name_or_id.isdecimal():
        return int(name_or_id)
    return int((await find(project, kind, name_or_id))["id"])


async def image_for(project: Project, image: str, server_type: str) -> str:
    """A name or id as it is. For a label selector, the newest snapshot that the type can run."""
    if not _SELECTOR.search(image):
        return image
    architecture = (await find(project, "server_type", server_type))["architecture"]
    reply = await project.look_up(
        "/images",
        label_selector=image,
        architecture=architecture,
        type="snapshot",
        status="available",
        sort="created:desc",
        per_page=1,
    )
    if not reply["images"]:
        message = f"no available {architecture} snapshot matches {image!r}"
        raise DriverError(ErrorKind.INVALID, message, "see `hcloud image list --type snapshot`")
    return str(reply["images"][0]["id"])


async def network_with(project: Project, subnet: str, networks: list[str]) -> int:
    ranges = []
    for name in networks:
        network = await find(project, "network", name)
        ranges += [each["ip_range"] for each in network["subnets"]]
        if subnet in ranges:
            return int(network["id"])
    hint = f"set `subnet` to one of {', '.join(ranges)}" if ranges else "add it at Hetzner"
    raise DriverError(ErrorKind.INVALID, f"none of `networks` has the subnet {subnet}", hint)
