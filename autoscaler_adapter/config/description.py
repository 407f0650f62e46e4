"""Checks a driver's description by the rules of the config's own `node` key."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import Field, ValidationError
from pydantic_core import ErrorDetails

from autoscaler_adapter.config.fields import Settings
from autoscaler_adapter.config.node import NodeConfig
from autoscaler_adapter.core.model.errors import AdapterError
from autoscaler_adapter.core.model.spec import MEMORY, STORAGE
from autoscaler_adapter.core.model.template_status import Described
from autoscaler_adapter.telemetry import redact
from autoscaler_adapter.util.quantity import parse_quantity
from autoscaler_adapter.util.text import clip, printable, some

# No machine has more, so a larger value has the wrong unit.
_LARGEST = {MEMORY: "256Ti", STORAGE: "16Pi"}
_DEEPEST = 4  # node.taints[0].key
_LONGEST_PROBLEM = 250


class _Description(Settings):
    node: NodeConfig
    price_per_hour: Annotated[float, Field(ge=0, le=1_000_000)] | None = None


def read_description(node: object, price_per_hour: object = None) -> Described:
    """Raises `AdapterError`, which names the keys that are wrong."""
    data = _as_in_a_file({"node": node, "pricePerHour": price_per_hour}, _DEEPEST)
    try:
        checked = _Description.model_validate(data, by_name=False)
    except ValidationError as error:
        raise _unusable([*map(_problem, error.errors(include_url=False))]) from None
    described = checked.node.spec()
    problems = [
        f"its {name} of {amount} is more than any machine has"
        for name, amount in described.capacity.items()
        if name in _LARGEST and parse_quantity(amount) > parse_quantity(_LARGEST[name])
    ]
    if described.capacity.get(STORAGE) == "0":
        problems.append(f"its {STORAGE} is 0")
    if problems:
        raise _unusable(problems)
    return Described(described, checked.price_per_hour)


def _problem(found: ErrorDetails) -> str:
    cause = "unknown key" if found["type"] == "extra_forbidden" else found["msg"]
    return f"{'.'.join(map(str, found['loc']))}: {cause.removeprefix('Value error, ')}"


def _unusable(problems: list[str]) -> AdapterError:
    causes = [clip(printable(redact(text)), _LONGEST_PROBLEM) for text in problems]
    return AdapterError(f"the description cannot be used: {some(causes)}")


def _as_in_a_file(value: object, depth: int) -> object:
    """The file's parser gives every value as text, and the model expects that."""
    if isinstance(value, Mapping) and depth:
        return {k: _as_in_a_file(v, depth - 1) for k, v in value.items() if v is not None}
    if isinstance(value, list | tuple) and depth:
        return [_as_in_a_file(item, depth - 1) for item in value]
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float) else value
