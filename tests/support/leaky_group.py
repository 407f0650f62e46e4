"""A third party's group driver that puts its `text` in every report that it can make."""

import logging
from pathlib import Path

from autoscaler_adapter.drivers import (
    ErrorKind,
    Fault,
    GroupDriver,
    GroupListing,
    Settings,
)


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
    metadata = folder / "leaky-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: leaky\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        f"[autoscaler_adapter.drivers]\nleaky = {__name__}:LeakyGroup\n"
    )
    return {"PYTHONPATH": f"{folder}:{Path(__file__).parents[2]}"}
