"""Checks that span several keys or pools.

They read the document and not the models, so they also report on a file that has other mistakes.
"""

from collections.abc import Hashable, Iterator
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from autoscaler_adapter.config.document import Item
from autoscaler_adapter.config.fields import DriverModels, is_empty
from autoscaler_adapter.config.problems import KeyPath, Problem
from autoscaler_adapter.config.references import Resolver
from autoscaler_adapter.config.sections import (
    Size,
)
from autoscaler_adapter.config.validation import validate
from autoscaler_adapter.core.model.errors import AdapterError

_NEED_CLUSTER = {
    "join": "each machine's token is made in the cluster",
    "replace": "a machine's Node is drained before it goes",
}
_SIZE = TypeAdapter[int](Size)
_ENOUGH_PROBLEMS = 20_000  # many are one and the same, typed under `defaults`


def of_each_pool(document: Item, key: str) -> Iterator[tuple[KeyPath, Item]]:
    pools = document.child("pools")
    if pools and isinstance(pools.value, list):
        for index, pool in enumerate(pools.value):
            if item := pool.child(key):
                yield ("pools", index, key), item


def _text(item: Item | None, folder: Path) -> str | None:
    """The resolved text, if there is any. If not, the check of the sections says why."""
    if item is None or not isinstance(item.value, str) or is_empty(item.value):
        return None
    resolver = Resolver(folder)
    text = str(resolver.resolve(item, ()))
    return None if resolver.problems else text


def duplicate_pools(document: Item, folder: Path) -> Iterator[Problem]:
    lines: dict[str, int] = {}
    for keys, item in of_each_pool(document, "name"):
        name = _text(item, folder)
        if name in lines:
            message = f"the pool on line {lines[name]} has this name too; rename one of the two"
            yield Problem(item.line, keys, message)
        elif name:
            lines[name] = item.line


def without_cluster(document: Item) -> Iterator[Problem]:
    kubernetes = document.child("kubernetes")
    if kubernetes and not is_empty(kubernetes.value):
        return
    for key, why in _NEED_CLUSTER.items():
        for keys, item in of_each_pool(document, key):
            if isinstance(item.value, dict):
                hint = "add `kubernetes: {inCluster: true}`, or a kubeconfig"
                yield Problem(item.line, keys, f"needs kubernetes, since {why}", hint)


def schedules_above_max(document: Item, folder: Path) -> Iterator[Problem]:
    for keys, schedules in of_each_pool(document, "schedules"):
        pool, _ = document.locate(keys[:-1])
        most = _size(pool.child("max"), folder)
        for index in range(len(schedules.value) if isinstance(schedules.value, list) else 0):
            item = schedules.find(index, "min")
            least = _size(item, folder)
            if item and least and most is not None and least > most:
                hint = "lower it, or raise the pool's max"
                yield Problem(item.line, (*keys, index, "min"), "more than max", hint)


def _size(item: Item | None, folder: Path) -> int | None:
    try:
        return _SIZE.validate_python(_text(item, folder))
    except ValidationError:
        return None


def driver_problems(document: Item, folder: Path, driver_model: DriverModels) -> list[Problem]:
    problems: list[Problem] = []
    taken: dict[tuple[str, Hashable], int] = {}
    for keys, item in of_each_pool(document, "driver"):
        kind = item.child("type")
        name = _text(kind, folder)
        if kind is None or name is None or len(problems) > _ENOUGH_PROBLEMS:
            continue
        try:
            model = driver_model(name)
        except AdapterError as error:
            problems.append(Problem(kind.line, (*keys, "type"), error.cause, error.hint))
            continue
        settings, invalid = validate(model, item.without("type"), keys, folder)
        problems += invalid
        if settings is None or (identity := settings.backend_identity()) is None:
            continue
        line = document.locate(keys[:-1])[0].line  # the driver's own may be that of an anchor
        if first := taken.get((name, identity)):
            cause = f"the pool on line {first} manages the same machines"
            hint = "give each pool a group or a state of its own"
            problems.append(Problem(line, keys, cause, hint))
        taken.setdefault((name, identity), line)
    return problems
