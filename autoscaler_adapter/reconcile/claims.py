"""Keeping each providerID in one configured pool."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from autoscaler_adapter.core.sync.observe import Owner
from autoscaler_adapter.store import Store


class Claims:
    def __init__(self, store: Store, configured: Collection[str]) -> None:
        self.configured = configured
        self._store = store
        # Pools commit on their own, so an id is held from the moment that one asks for it.
        self._reserved: dict[str, str] = {}

    @contextmanager
    def for_pool(self, name: str) -> Iterator[Owner]:
        """For as long as one listing is being stored."""
        ours: list[str] = []

        def owner(provider_id: str) -> str | None:
            for other, pool in self._store.pools.items():
                held = provider_id in pool.machines.by_provider_id
                if held and other != name and other in self.configured:
                    return other
            if provider_id not in self._reserved:
                self._reserved[provider_id] = name
                ours.append(provider_id)
            return None if self._reserved[provider_id] == name else self._reserved[provider_id]

        try:
            yield owner
        finally:
            for provider_id in ours:
                self._reserved.pop(provider_id, None)
