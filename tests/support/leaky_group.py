"""A third party's group driver that puts its `text` in every report that it can make."""

import logging

from autoscaler_adapter.drivers import (
    ErrorKind,
    Fault,
    GroupDriver,
    GroupListing,
    Settings,
)
from tests.support.plugin import install_driver


class LeakySettings(Settings):
    text: str


class LeakyGroup(GroupDriver[LeakySettings]):
    settings_model = LeakySettings
    size = 0

    async def list_group(self):
        text = self.settings.text
        return GroupListing(
            members=[],
            size=self.size,
            launch_failure=Fault(ErrorKind.QUOTA, f"launch {text}") if self.size else None,
            problem=f"problem {text}",
            warnings=[f"warning {text}"],
        )

    async def resize(self, size):
        try:
            raise ValueError(self.settings.text)
        except ValueError:
            logging.getLogger("sdk").exception("library %r", self.settings.text)
        self.size = size

    async def remove(self, members):
        raise NotImplementedError


def install(folder):
    """Return the environment under which `driver.type` may be `leaky`."""
    return install_driver(folder, "leaky", LeakyGroup)
