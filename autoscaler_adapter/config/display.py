"""The config as it was understood, with its defaults filled in and its secrets masked."""

from typing import Any

from autoscaler_adapter.config.document import Item
from autoscaler_adapter.config.fields import DriverModels
from autoscaler_adapter.config.loader import Config
from autoscaler_adapter.config.node import NodeConfig
from autoscaler_adapter.config.references import has_reference, with_masks
from autoscaler_adapter.config.secrets import SECRET_KEY, URI_PASSWORD
from autoscaler_adapter.telemetry.redaction import MASK

_AS_IN_THE_FILE: dict[str, Any] = {"mode": "json", "by_alias": True, "exclude_none": True}


def resolved(config: Config, driver_model: DriverModels) -> object:
    """Plain data, under the file's keys."""
    sections = config.sections.model_copy(update={"data_dir": config.data_dir})
    data = sections.model_dump(**_AS_IN_THE_FILE)
    for entry, pool in zip(data["pools"], config.pools.values(), strict=True):
        settings = pool.driver.settings(driver_model(pool.driver.type))
        entry["node"] = node_keys(pool.node)
        entry["driver"] |= settings.model_dump(**_AS_IN_THE_FILE)
    return _masked(data, config.document, "")


def node_keys(node: NodeConfig) -> dict[str, Any]:
    """Without a size, the driver's description fills in the rest, so no default is claimed."""
    described = set() if node.cpu and node.memory else {"arch", "pods"} - node.model_fields_set
    return node.model_dump(**_AS_IN_THE_FILE, exclude=described)


def _masked(value: object, typed: Item | None, key: str) -> object:
    """Mask by position, which also covers values too short or too changed to be found by text."""
    if typed and isinstance(typed.value, str) and has_reference(typed.value):
        value = with_masks(typed.value)
    if isinstance(value, dict):
        return {k: _masked(v, typed and typed.child(k), k) for k, v in value.items()}
    if isinstance(value, list):
        return [_masked(v, typed and typed.child(i), key) for i, v in enumerate(value)]
    if SECRET_KEY.search(key) and not isinstance(value, bool):
        return MASK
    if key == "uri" and isinstance(value, str) and (match := URI_PASSWORD.search(value)):
        return value[: match.start("password")] + MASK + value[match.end("password") :]
    return value
