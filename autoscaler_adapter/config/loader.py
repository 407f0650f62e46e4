"""Turns the file into a `Config`, or into one report of all that is wrong with it."""

import builtins
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from platformdirs import user_state_path
from pydantic import TypeAdapter, ValidationError

from autoscaler_adapter.config.defaults import with_defaults
from autoscaler_adapter.config.digests import key_digests
from autoscaler_adapter.config.document import Item, parse, read_bytes
from autoscaler_adapter.config.fields import Settings, is_empty
from autoscaler_adapter.config.launch import launch_hash
from autoscaler_adapter.config.node import NodeConfig
from autoscaler_adapter.config.origins import at_origins
from autoscaler_adapter.config.problems import ConfigError, KeyPath, Problem
from autoscaler_adapter.config.references import Resolver
from autoscaler_adapter.config.secrets import fingerprint
from autoscaler_adapter.config.sections import (
    GrpcConfig,
    HttpConfig,
    KubernetesConfig,
    MongoConfig,
    ReconcileConfig,
    Sections,
    Size,
)
from autoscaler_adapter.config.validation import validate
from autoscaler_adapter.core.model.errors import AdapterError
from autoscaler_adapter.core.model.spec import PoolSpec

S = TypeVar("S", bound=Settings)
DriverModels = Callable[[str], type[Settings]]

_SERVING_SECTIONS = ("grpc", "http", "kubernetes")
_NEED_CLUSTER = {
    "join": "each machine's token is made in the cluster",
    "replace": "a machine's Node is drained before it goes",
}
_SIZE = TypeAdapter[int](Size)
_ENOUGH_PROBLEMS = 20_000  # many are one and the same, typed under `defaults`


@dataclass(frozen=True, slots=True)
class DriverConfig:
    """A pool's `driver` key, as it was typed."""

    type: str
    _item: Item = field(repr=False)
    _file: Path
    _keys: KeyPath = field(compare=False)

    def settings(self, model: builtins.type[S]) -> S:
        """Check the keys against the driver's model, reading each `${...}` afresh."""
        settings, problems = validate(model, self._item, self._keys, self._file.parent)
        if settings is None:
            raise ConfigError(self._file, problems)
        return settings


@dataclass(frozen=True, slots=True)
class PoolConfig:
    """What a pool's driver needs. The rest is in its `PoolSpec`."""

    name: str
    node: NodeConfig
    driver: DriverConfig
    fingerprint: str = field(compare=False)  # of all the pool's keys, for comparing replicas


@dataclass(frozen=True, slots=True)
class Config:
    path: Path  # absolute, with symlinks kept, since a ConfigMap changes by swapping one
    cluster: str
    mongo: MongoConfig | None
    data_dir: Path
    grpc: GrpcConfig
    http: HttpConfig
    reconcile: ReconcileConfig
    kubernetes: KubernetesConfig | None
    gpu_label: str
    specs: Mapping[str, PoolSpec]
    pools: Mapping[str, PoolConfig]
    # For showing the file: as it was typed but with `defaults` merged, and as it was understood.
    document: Item = field(repr=False, compare=False)
    sections: Sections = field(repr=False, compare=False)


def load(path: Path, *, driver_model: DriverModels | None = None) -> Config:
    """Read the file, or raise ConfigError.

    With `driver_model`, every value is needed and drivers' keys are checked too. Without it, the
    result is for a command that does not serve: drivers' keys wait until `settings` is called,
    no pool has a launch hash, and a section that only `serve` uses, such as a pool's `join`, is
    left out if a `${...}` in it cannot be resolved.
    """
    return from_document(path, *parse(path, read_bytes(path)), driver_model)


def from_document(
    path: Path, document: Item, problems: list[Problem], driver_model: DriverModels | None = None
) -> Config:
    file = path.absolute()
    document, misplaced = with_defaults(path, document)
    needed = document if driver_model else _without_unresolved(document, file.parent)
    sections, invalid = validate(Sections, needed, (), file.parent, optional=_under_driver)
    problems += [*misplaced, *invalid, *_duplicate_pools(document, file.parent)]
    problems += _schedules_above_max(document, file.parent)
    if driver_model:
        problems += _without_cluster(document)
        problems += _driver_problems(document, file.parent, driver_model)
    if sections is None or problems:
        raise ConfigError(path, at_origins(document, problems))

    pools, specs = {}, {}
    for pool, (keys, item) in zip(sections.pools, _of_each_pool(document, "driver"), strict=True):
        driver = DriverConfig(pool.driver.type, item.without("type"), file, keys)
        typed, _ = document.locate(keys[:-1])
        pools[pool.name] = PoolConfig(pool.name, pool.node, driver, fingerprint(typed))
        spec = pool.spec(sections.gpu_label, sections.reconcile.lost_after)
        if driver_model:
            launch_keys = driver_model(driver.type).launch_keys
            spec = replace(spec, launch_hash=launch_hash(typed, launch_keys))
            spec = replace(spec, key_digests=key_digests(document, typed))
        specs[pool.name] = spec
    return Config(
        path=file,
        cluster=sections.cluster,
        mongo=sections.mongo,
        data_dir=sections.data_dir or user_state_path("autoscaler-adapter") / sections.cluster,
        grpc=sections.grpc,
        http=sections.http,
        reconcile=sections.reconcile,
        kubernetes=sections.kubernetes,
        gpu_label=sections.gpu_label,
        specs=specs,
        pools=pools,
        document=document,
        sections=sections,
    )


def require_join(config: Config, pool: str) -> None:
    """Raise ConfigError if the pool's `join` was left out because of a `${...}` in it."""
    keys = ("pools", list(config.pools).index(pool), "join")
    resolver = Resolver(config.path.parent)
    if join := config.document.find(*keys):
        resolver.resolve(join, keys)
    if resolver.problems:
        raise ConfigError(config.path, at_origins(config.document, resolver.problems))


def _under_driver(keys: KeyPath) -> bool:
    """Whether these are keys of a driver's own model."""
    return len(keys) > 3 and (keys[0], keys[2]) == ("pools", "driver") and keys[3] != "type"


def _without_unresolved(document: Item, folder: Path) -> Item:
    def resolvable(parent: Item, key: str) -> Item:
        resolver = Resolver(folder)
        if section := parent.child(key):
            resolver.resolve(section, ())
        return parent.without(key) if resolver.problems else parent

    for name in _SERVING_SECTIONS:
        document = resolvable(document, name)
    pools = document.child("pools")
    if isinstance(document.value, dict) and pools and isinstance(pools.value, list):
        pools = replace(pools, value=[resolvable(pool, "join") for pool in pools.value])
        document = replace(document, value=document.value | {"pools": pools})
    return document


def _of_each_pool(document: Item, key: str) -> Iterator[tuple[KeyPath, Item]]:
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


def _duplicate_pools(document: Item, folder: Path) -> Iterator[Problem]:
    lines: dict[str, int] = {}
    for keys, item in _of_each_pool(document, "name"):
        name = _text(item, folder)
        if name in lines:
            message = f"the pool on line {lines[name]} has this name too; rename one of the two"
            yield Problem(item.line, keys, message)
        elif name:
            lines[name] = item.line


def _without_cluster(document: Item) -> Iterator[Problem]:
    kubernetes = document.child("kubernetes")
    if kubernetes and not is_empty(kubernetes.value):
        return
    for key, why in _NEED_CLUSTER.items():
        for keys, item in _of_each_pool(document, key):
            if isinstance(item.value, dict):
                hint = "add `kubernetes: {inCluster: true}`, or a kubeconfig"
                yield Problem(item.line, keys, f"needs kubernetes, since {why}", hint)


def _schedules_above_max(document: Item, folder: Path) -> Iterator[Problem]:
    for keys, schedules in _of_each_pool(document, "schedules"):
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


def _driver_problems(document: Item, folder: Path, driver_model: DriverModels) -> list[Problem]:
    problems: list[Problem] = []
    taken: dict[tuple[str, Hashable], int] = {}
    for keys, item in _of_each_pool(document, "driver"):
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
