"""A digest of each key that bears on a pool, by which history can name the keys that changed."""

from collections.abc import Iterator

from autoscaler_adapter.config.document import Item
from autoscaler_adapter.config.fields import is_empty
from autoscaler_adapter.config.secrets import fingerprint

# Replicas may differ in the last three, and every change of leader would then look like an edit.
_IGNORED = {"pools", "name", "cluster", "mongo", "dataDir", "http", "grpc.address"}
_LENGTH = 8


def key_digests(document: Item, pool: Item) -> tuple[tuple[str, str], ...]:
    """Of the pool's keys, with its defaults merged, and of those at the top of the file."""
    keys = (*_keys(document), *_keys(pool))
    return tuple(sorted((path, fingerprint(item)[:_LENGTH]) for path, item in keys))


def _keys(parent: Item, prefix: str = "") -> Iterator[tuple[str, Item]]:
    """Two levels deep. Further down, the names are the user's own, and there may be any number."""
    for key, item in parent.value.items() if isinstance(parent.value, dict) else ():
        if prefix + key in _IGNORED or is_empty(item.value):
            continue
        if isinstance(item.value, dict) and item.value and not prefix:
            yield from _keys(item, f"{key}.")
        else:
            yield prefix + key, Item({key: item}, item.line)  # the key shows if it is a secret
