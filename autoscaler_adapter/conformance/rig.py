"""How the suite inspects a backend and causes faults in it, without going through the driver."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager

import pytest


class Rig(ABC):
    """An empty pool `pool` of the cluster `test`. A fault that it leaves out skips its test."""

    driver: Mapping[str, object]
    """The pool's `driver` section, with its `type`."""

    page_size: int = 3
    """The most machines in one page of a listing. The suite grows a pool past it."""

    @abstractmethod
    def provider_ids(self) -> Collection[str]:
        """The machines that exist, including those on their way up or out."""

    def advance(self) -> None:  # noqa: B027 - optional
        """Let the backend take its next step, such as booting. It is called between passes."""

    def without_capacity(self) -> AbstractContextManager[object]:
        """No new machine can be had."""
        pytest.skip("this backend does not run out of capacity")

    def throttling(self) -> AbstractContextManager[object]:
        """Writes are refused for coming too fast. Listings may be, too."""
        pytest.skip("this backend does not throttle")

    def rejecting_credentials(self) -> AbstractContextManager[object]:
        pytest.skip("this backend takes no credentials")

    def lose_next_reply(self) -> None:
        """The next write takes effect, and its caller gets no answer."""
        pytest.skip("this backend has no replies to lose")
