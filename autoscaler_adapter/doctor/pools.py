"""Findings about a pool and its backend."""

from collections.abc import Iterator

from autoscaler_adapter.core.model.conditions import Condition, ConditionType
from autoscaler_adapter.core.model.errors import ErrorKind, Fault
from autoscaler_adapter.core.model.listing import Listing
from autoscaler_adapter.core.model.pool import Pool
from autoscaler_adapter.core.model.spec import PoolSpec
from autoscaler_adapter.doctor.findings import Check, Finding, of_condition
from autoscaler_adapter.status import PoolSummary


def of_records(stored: PoolSummary) -> Iterator[Finding]:
    """All that can be said of a pool without its config."""
    return (of_condition(c, f"pool/{stored.pool.name}") for c in stored.conditions)


def of_pool(stored: PoolSummary, fresh: PoolSummary) -> Iterator[Finding]:
    """`fresh` is `stored` after a new listing, so it shows what no replica has seen yet."""
    pool, spec, subject = stored.pool, stored.spec, f"pool/{stored.pool.name}"
    found = {condition.type: condition for condition in (*fresh.conditions, *stored.conditions)}
    found.pop(ConditionType.LIST_FAILING, None)  # `of_listing` reports it, with more detail
    found.pop(ConditionType.TEMPLATE_MISMATCH, None)  # and `of_template` this one
    yield from (of_condition(condition, subject) for condition in found.values())
    if spec is None or pool.paused(spec):
        return
    errors = (machine.error for machine in pool.machines.unsettled)
    if refused := next((e for e in errors if e and e.kind is ErrorKind.AUTH), None):
        hint = "give the driver's credentials the right to create and delete machines"
        yield Check.CREDENTIALS_REFUSED.found(subject, refused.message, hint)
    yield from _at_max(fresh.pool, spec)


def _at_max(pool: Pool, spec: PoolSpec) -> Iterator[Finding]:
    lowest, highest = pool.bounds(spec)
    fixed_on_purpose = lowest == highest >= spec.max
    size = pool.desired_count - pool.surge()
    if size < highest or fixed_on_purpose:
        return
    sources = ["max in the config"] if spec.max == highest else []
    if pool.status.group and pool.status.group.max <= highest:
        sources.append("the group's own maximum")
    message = f"it has {size} of at most {highest} ({sources[0]}), so it cannot grow"
    hint = f"if pods are pending, raise {' and '.join(sources)}"
    yield Check.AT_MAX.found(f"pool/{pool.name}", message, hint)


def of_listing(stored: Pool, listing: Listing | Fault) -> Iterator[Finding]:
    """Our listing and that of `serve` may differ, since each has its own environment."""
    theirs = stored.status.list_error
    if isinstance(listing, Fault):
        only_here = stored.status.listed and not theirs and not stored.corruption
        aside = " (the last listing by `serve` worked)" if only_here else ""
        yield _cannot_list(stored.name, listing, aside)
        if theirs and theirs.kind is not listing.kind:
            yield _cannot_list(stored.name, theirs, " (as `serve` saw it)")
        return
    if theirs:
        yield _cannot_list(stored.name, theirs, " (as `serve` saw it; it works from here)")
    for warning in listing.group.warnings if listing.group else ():
        hint = "change this setting at the backend, unless you accept the risk"
        yield Check.BACKEND_RISK.found(f"pool/{stored.name}", warning, hint)


def _cannot_list(pool: str, fault: Fault, aside: str) -> Finding:
    message, retry = f"cannot list: {fault}{aside}", f"`test-driver {pool}` tries again"
    if fault.kind is ErrorKind.AUTH:
        hint = f"renew the driver's credentials, or widen their rights; {retry}"
        return Check.CREDENTIALS_REFUSED.found(f"pool/{pool}", message, hint)
    kind = ConditionType.LIST_FAILING
    return of_condition(Condition(kind, message, f"{kind.hint}; {retry}"), f"pool/{pool}")
