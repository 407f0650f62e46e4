"""What a group launches, whether a launch template, a configuration or a mixed policy says so."""

from dataclasses import dataclass

from autoscaler_adapter.drivers import DriverError, ErrorKind
from autoscaler_adapter.drivers.backends.aws.api import Api, Json

_TYPES_PER_REQUEST = 100
_WAYS_TO_CHOOSE = ("InstanceType", "InstanceRequirements")


@dataclass(frozen=True, slots=True)
class Launch:
    """One instance type that the group may launch, and what it is launched with."""

    type: Json
    """As DescribeInstanceTypes gives it."""
    settings: Json
    """A launch template's data, or a launch configuration."""
    image: Json
    """Empty if it cannot be read."""


def version_query(specification: Json) -> Json:
    """For DescribeLaunchTemplateVersions. A group shows the id and the name, and EC2 takes one."""
    by = "LaunchTemplateId" if "LaunchTemplateId" in specification else "LaunchTemplateName"
    return {by: specification[by], "Versions": [specification.get("Version") or "$Default"]}


class Launches:
    """Reads each launch template and image once, however many overrides share it."""

    def __init__(self, api: Api, warnings: list[str]) -> None:
        self._api, self._warnings = api, warnings
        self._templates: dict[str, Json] = {}
        self._images: dict[str, Json] = {}

    async def of(self, group: Json) -> list[Launch]:
        choices = []
        for settings in await self._settings(group):
            image = await self._image(settings.get("ImageId", ""))
            choices += [(name, settings, image) for name in await self._names(settings, image)]
        names = list(dict.fromkeys(name for name, _, _ in choices))
        types = await self._types(names)
        if not types:
            cause = f"{self._api.region} has no instance type {' or '.join(names)}"
            cause = cause if names else "no instance type fits the group's launch settings"
            raise DriverError(ErrorKind.INVALID, cause, "correct the group or its launch template")
        # A type that the region lacks is never launched.
        return [Launch(types[name], data, image) for name, data, image in choices if name in types]

    async def _settings(self, group: Json) -> list[Json]:
        if name := group.get("LaunchConfigurationName"):
            return await self._api.all_of(
                "LaunchConfigurations",
                "autoscaling",
                "describe_launch_configurations",
                LaunchConfigurationNames=[name],
            )
        if "MixedInstancesPolicy" not in group:
            return [await self._template(group["LaunchTemplate"])]
        mixed, found = group["MixedInstancesPolicy"]["LaunchTemplate"], []
        for override in mixed.get("Overrides") or [{}]:
            settings = await self._template((mixed | override)["LaunchTemplateSpecification"])
            if override.keys() & _WAYS_TO_CHOOSE:
                settings = {k: v for k, v in settings.items() if k not in _WAYS_TO_CHOOSE}
            found.append(settings | override)
        return found

    async def _template(self, specification: Json) -> Json:
        query = version_query(specification)
        if (key := str(query)) not in self._templates:
            data = await self._template_data(query)
            if data.get("ImageId", "").startswith("resolve:ssm:"):
                try:
                    data = await self._template_data(query | {"ResolveAlias": True})
                except DriverError as error:
                    self._do_without_image(error)
                    del data["ImageId"]
            self._templates[key] = data
        return self._templates[key]

    async def _template_data(self, query: Json) -> Json:
        operation = "describe_launch_template_versions"
        for version in await self._api.all_of("LaunchTemplateVersions", "ec2", operation, **query):
            return dict(version["LaunchTemplateData"])
        cause = f"the group's launch template has no version {query['Versions'][0]}"
        raise DriverError(ErrorKind.INVALID, cause, "point the group at one that exists")

    async def _image(self, image_id: str) -> Json:
        if image_id and image_id not in self._images:
            self._images[image_id] = {}
            try:
                images = await self._api.all_of(
                    "Images", "ec2", "describe_images", ImageIds=[image_id]
                )
                if not images:
                    raise DriverError(ErrorKind.INVALID, f"there is no image {image_id}")
                self._images[image_id] = images[0]
            except DriverError as error:
                self._do_without_image(error)
        return self._images.get(image_id, {})

    def _do_without_image(self, error: DriverError) -> None:
        if error.fault.kind.passes:  # better no new description than one that has lost its disk
            raise error
        self._warnings.append(f"the size of the disk is unknown: {error.fault.message}")

    async def _names(self, settings: Json, image: Json) -> list[str]:
        if "InstanceRequirements" not in settings:
            return [settings["InstanceType"]] if "InstanceType" in settings else []
        if not image:
            raise DriverError(
                ErrorKind.INVALID,
                "the group picks instance types by requirements, and its image cannot be read",
                "allow ec2:DescribeImages, and check the launch template's image",
            )
        matches = await self._api.all_of(
            "InstanceTypes",
            "ec2",
            "get_instance_types_from_instance_requirements",
            ArchitectureTypes=[image["Architecture"]],
            VirtualizationTypes=[image["VirtualizationType"]],
            InstanceRequirements=settings["InstanceRequirements"],
        )
        return sorted(match["InstanceType"] for match in matches)

    async def _types(self, names: list[str]) -> dict[str, Json]:
        types = []
        for start in range(0, len(names), _TYPES_PER_REQUEST):
            # A filter, since `InstanceTypes` is refused whole if the region lacks one of them.
            wanted = {"Name": "instance-type", "Values": names[start : start + _TYPES_PER_REQUEST]}
            types += await self._api.all_of(
                "InstanceTypes", "ec2", "describe_instance_types", Filters=[wanted]
            )
        return {each["InstanceType"]: each for each in types}
