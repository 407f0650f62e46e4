"""Finds MongoDB through an invalid config, so that `status` and `pause` work in an incident."""

import codecs
import re
from difflib import get_close_matches
from pathlib import Path

from autoscaler_adapter.config.document import Item, parse, read_bytes
from autoscaler_adapter.config.loader import Config, from_document, load
from autoscaler_adapter.config.problems import ConfigError, Problem

# The last two belong under `mongo`. At the top level they have lost their indentation.
_LOCATION_KEYS = ("cluster", "mongo", "datadir", "uri", "database")
_TOP_LEVEL_KEY = re.compile(rb"""["']?(\w+)""")


def load_for_incident(path: Path) -> tuple[Config, ConfigError | None]:
    """The config, or else what `load_location` reads and the error that stopped the rest."""
    try:
        return load(path), None
    except ConfigError as error:
        try:
            return load_location(path), error
        except ConfigError:
            raise error from None


def load_location(path: Path) -> Config:
    """A config with the file's `cluster`, `mongo` and `dataDir`, other defaults, and no pools."""
    data = read_bytes(path)
    try:
        document, problems = parse(path, data)
    except ConfigError:
        document, problems = parse(path, _location_lines(data))
    if not isinstance(document.value, dict):
        raise ConfigError(path, [Problem(document.line, (), "not a mapping")])
    kept = {key: item for key, item in document.value.items() if _is_location(key)}
    problems = [problem for problem in problems if problem.keys and problem.keys[0] in kept]
    return from_document(path, Item(kept | {"pools": Item([], 0)}, document.line), problems)


def _is_location(key: str) -> bool:
    """A misspelt key counts too, and is then refused. Ignoring it would open the wrong database."""
    return bool(get_close_matches(key[:100].lower(), _LOCATION_KEYS, cutoff=0.75))


def _location_lines(data: bytes) -> bytes:
    """The file with every other top-level key blanked out, along with what is indented under it."""
    lines, wanted = [], False
    for line in data.removeprefix(codecs.BOM_UTF8).splitlines():
        if key := _TOP_LEVEL_KEY.match(line):
            wanted = _is_location(key[1].decode())
        lines.append(line if wanted else b"")
    return b"\n".join(lines)
