"""A pool's `replace` key."""

from typing import Annotated

from pydantic import Field

from autoscaler_adapter.config.fields import Duration, Settings
from autoscaler_adapter.config.schedules import MAX_WINDOWS, WindowConfig
from autoscaler_adapter.core.model.spec import MAX_SURGE, ReplaceSpec


class ReplaceConfig(Settings):
    outdated: bool = False
    """Replaces machines whose launch settings have changed."""
    max_age: Annotated[Duration, Field(gt=0)] | None = None
    """Replaces machines whose Node is older than this."""
    unready_for: Annotated[Duration, Field(gt=0)] | None = None
    """Replaces machines whose Node has been unready for this long."""
    max_surge: Annotated[int, Field(ge=0, le=MAX_SURGE)] = 1
    """How many machines are added at once, even above max. With 0, the old one is drained first."""
    windows: tuple[WindowConfig, ...] = Field(default=(), max_length=MAX_WINDOWS)
    """When a replacement for outdated or maxAge may start. Without any, at any time."""

    def spec(self) -> ReplaceSpec:
        return ReplaceSpec(
            outdated=self.outdated,
            max_age=self.max_age,
            unready_for=self.unready_for,
            max_surge=self.max_surge,
            windows=tuple(window.window() for window in self.windows),
        )
