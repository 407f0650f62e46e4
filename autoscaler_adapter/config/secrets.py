"""Secrets that were typed into the file, and a hash of a pool's settings that leaves them out."""

import hashlib
import json
import re

from autoscaler_adapter.config.document import Item

SECRET_KEY = re.compile(r"(token|secret|password|(api|access|secret|private)_?key)$", re.IGNORECASE)
# Up to the last @, so that a password that should have been escaped is caught whole.
URI_PASSWORD = re.compile(r"(?<=://)[^:/@]*:(?P<password>.+)@", re.DOTALL)
_PASSWORD_IN_TEXT = re.compile(r"(?P<user>://[^:/@\s]*:)[^/\s]+@")


def fingerprint(pool: Item) -> str:
    """A hash of the keys as typed, so what `${...}` brings in does not count, nor their order."""
    text = json.dumps(_without_secrets(pool, ""), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _without_secrets(item: Item, key: str) -> object:
    if isinstance(item.value, dict):
        return {name: _without_secrets(child, name) for name, child in item.value.items()}
    if isinstance(item.value, list):
        return [_without_secrets(child, key) for child in item.value]
    if SECRET_KEY.search(key) and "${" not in item.value:
        return None
    return without_passwords(item.value)


def without_passwords(text: str) -> str:
    return _PASSWORD_IN_TEXT.sub(r"\g<user>@", text)
