"""Storing a driver's description of a pool's machines."""

from dataclasses import replace

from autoscaler_adapter.core.model.errors import Fault
from autoscaler_adapter.core.model.pool import Change, Pool
from autoscaler_adapter.core.model.spec import (
    CPU,
    MEMORY,
    NodeSpec,
    PoolSpec,
)
from autoscaler_adapter.core.model.template_status import Described, TemplateStatus
from autoscaler_adapter.core.nodes.well_known import INSTANCE_TYPE, is_topology

Answer = Described | Fault | None
"""A driver's latest answer. None is that of a driver that does not describe its machines."""


def flaw(spec: PoolSpec, described: NodeSpec) -> str:
    """Why a description that is valid in itself will not do for this pool."""
    missing = [name for name in (CPU, MEMORY) if name not in spec.node.over(described).capacity]
    return f"neither the description nor the config gives {' or '.join(missing)}" if missing else ""


def record_description(
    pool: Pool, now: float, *, spec: PoolSpec, answer: Answer, incomplete: bool = False
) -> Change | None:
    """`incomplete` is whether the driver said that it had to leave something out."""
    old = pool.status.template
    if isinstance(answer, Fault):
        new = replace(old, error=answer.replacing(old.error))
        return change_to(pool, new, f"no description ({answer})")
    if answer is None:
        return change_to(pool, replace(old, described=None, error=None), "no longer described")

    described, before = replace(answer, launch_hash=spec.launch_hash), old.described
    new = replace(old, error=None)
    if before and before.launch_hash == described.launch_hash:
        if _differ_in_kind(before.node, described.node):
            # It was changed at the backend, as with a new version of a launch template.
            new = replace(new, since=0.0 if old.launch_hash is None else now, learned=None)
        elif incomplete and described.price_per_hour is None:
            described = replace(described, price_per_hour=before.price_per_hour)
    return change_to(pool, replace(new, described=described), f"described: {summary(described)}")


def change_to(pool: Pool, new: TemplateStatus, detail: str) -> Change | None:
    if pool.corruption or new == pool.status.template:
        return None
    return Change("template", detail, status=replace(pool.status, template=new))


def _differ_in_kind(before: NodeSpec, after: NodeSpec) -> bool:
    """Values that only one of them has are ignored, since a permission may have changed."""
    pairs = [(before.arch, after.arch)]
    pairs += [(size, after.capacity.get(name, "")) for name, size in before.capacity.items()]
    pairs += [
        (v, after.labels.get(key, "")) for key, v in before.labels.items() if is_topology(key)
    ]
    return any(old and new and old != new for old, new in pairs)


def summary(described: Described) -> str:
    node, price = described.node, described.price_per_hour
    parts = [
        node.labels.get(INSTANCE_TYPE),
        *(f"{name} {amount}" for name, amount in node.capacity.items()),
        node.arch,
        None if price is None else f"{price:g} an hour",
    ]
    return ", ".join(filter(None, parts)) or "no size"
