"""Refuses a config that asks more of a driver than it can do. It takes no call to a backend."""

from collections.abc import Iterator
from contextlib import suppress

from autoscaler_adapter.config import Config, ConfigError
from autoscaler_adapter.config.origins import at_origins
from autoscaler_adapter.config.problems import KeyPath, Problem
from autoscaler_adapter.drivers import sanitize
from autoscaler_adapter.drivers.contract import can_join
from autoscaler_adapter.drivers.runner import DriverRunner


def require_abilities(config: Config) -> None:
    problems = []
    for index, pool in enumerate(config.pools):
        for within, cause, hint in _unmet(config, pool):
            keys = ("pools", index, *within)
            problems.append(Problem(config.document.locate(keys)[0].line, keys, cause, hint))
    if problems:
        raise ConfigError(config.path, at_origins(config.document, problems))


def described_pools(config: Config) -> set[str]:
    described = set()
    for name in config.pools:
        with suppress(Exception):  # `serve` reports a driver that cannot be built
            if DriverRunner(config, name).driver().describes:
                described.add(name)
    return described


def _unmet(config: Config, name: str) -> Iterator[tuple[KeyPath, str, str]]:
    pool, join = config.pools[name], config.specs[name].join
    missing = [key for key in ("cpu", "memory") if getattr(pool.node, key) is None]
    if not (join or missing):
        return
    try:
        driver = DriverRunner(config, name).driver()
    except Exception as error:
        yield ("driver",), sanitize.error(error).fault.message, ""
        return
    its_driver = f"the {pool.driver.type} driver"
    if join and not can_join(driver):
        hint = "take join out of this pool, with `join: null` if it is a default"
        yield ("join",), f"{its_driver} cannot pass user data to a machine", hint
    if not driver.describes:
        for key in missing:
            yield ("node", key), "missing", f"add this key, since {its_driver} does not supply it"
