"""Findings about the replicas, their certificates and the pools."""

from collections.abc import Iterator, Sequence

from autoscaler_adapter.core.model.conditions import Condition, ConditionType, Severity
from autoscaler_adapter.core.model.errors import ErrorKind, Fault
from autoscaler_adapter.core.model.health import conditions
from autoscaler_adapter.core.model.listing import Listing
from autoscaler_adapter.core.model.pool import Pool
from autoscaler_adapter.core.model.replica import Replica, cluster_conditions, last_refresh_at
from autoscaler_adapter.core.model.spec import PoolSpec
from autoscaler_adapter.doctor.findings import Finding
from autoscaler_adapter.util.duration import format_duration

_DAY = 86_400.0
_RENEW_WITHIN = 14 * _DAY
_URGENT_WITHIN = 3 * _DAY


def of_replicas(replicas: Sequence[Replica], leader: str | None, now: float) -> Iterator[Finding]:
    found = cluster_conditions(replicas, leader, now)
    yield from (_of_condition(condition, "cluster") for condition in found)
    alive = [replica for replica in replicas if replica.alive_until > now]
    silent = any(condition.type == "AutoscalerSilent" for condition in found)
    if alive and not silent and last_refresh_at(replicas) is None:
        hint = "start the cluster-autoscaler, with a cloud config that points here"
        message = "no autoscaler has called yet"
        yield Finding("AutoscalerSilent", Severity.WARNING, "cluster", message, hint)
    for replica in alive:
        if replica.certificates_end_at is not None:
            yield from of_certificates(f"replica/{replica.name}", replica.certificates_end_at, now)


def of_certificates(subject: str, end_at: float, now: float) -> Iterator[Finding]:
    left = end_at - now
    if left < _RENEW_WITHIN:
        when = f"expires in {roughly(left)}" if left > 0 else f"expired {roughly(-left)} ago"
        yield Finding(
            "CertificateExpiring",
            Severity.PROBLEM if left < _URGENT_WITHIN else Severity.WARNING,
            subject,
            f"the server's, the client CA's or the autoscaler's certificate {when}",
            "renew it; the adapter reloads its own, but the autoscaler must be restarted",
        )


def of_pool(stored: Pool, fresh: Pool, spec: PoolSpec | None, now: float) -> Iterator[Finding]:
    """`fresh` is `stored` with a new listing taken in, which shows what no replica has seen yet."""
    subject = f"pool/{stored.name}"
    found = {c.type: c for pool in (fresh, stored) for c in conditions(pool, spec, now)}
    found.pop(ConditionType.LIST_FAILING, None)  # `of_listing` knows more
    yield from (_of_condition(condition, subject) for condition in found.values())
    if spec is None or stored.paused(spec):
        return
    errors = (machine.error for machine in stored.machines.unsettled)
    if refused := next((e for e in errors if e and e.kind is ErrorKind.AUTH), None):
        hint = "give the driver's credentials the right to create and delete machines"
        yield Finding("CredentialsRefused", Severity.PROBLEM, subject, refused.message, hint)
    lowest, highest = fresh.bounds(spec)
    if lowest < highest <= fresh.desired_count:
        whose = "max in the config" if highest == spec.max else "the group's own maximum"
        message = f"it has {fresh.desired_count} of at most {highest}, so it cannot grow"
        hint = f"if pods are pending, raise {whose}"
        yield Finding("AtMax", Severity.WARNING, subject, message, hint)


def of_listing(stored: Pool, listing: Listing | Fault) -> Iterator[Finding]:
    """Our listing and that of `serve` may differ, since each has its own environment."""
    subject, theirs = f"pool/{stored.name}", stored.status.list_error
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
        yield Finding("BackendRisk", Severity.WARNING, subject, *cause_and_cure(warning))


def cause_and_cure(text: str, otherwise: str = "") -> tuple[str, str]:
    """Take apart one of our own messages, which read "cause; cure"."""
    cause, _, hint = text.rpartition("; ")
    return (cause, hint) if cause else (text, otherwise)


def roughly(seconds: float) -> str:
    unit = next((unit for unit in (_DAY, 3_600, 60) if seconds >= 2 * unit), 1)
    return format_duration(seconds // unit * unit)


def _cannot_list(pool: str, fault: Fault, aside: str) -> Finding:
    check, hint = "ListFailing", "check the backend, and the pool's driver keys"
    if fault.kind is ErrorKind.AUTH:
        check, hint = "CredentialsRefused", "renew the driver's credentials, or widen their rights"
    message = f"cannot list: {fault}{aside}"
    hint += f"; `test-driver {pool}` tries again"
    return Finding(check, Severity.PROBLEM, f"pool/{pool}", message, hint)


def _of_condition(condition: Condition, subject: str) -> Finding:
    kind = condition.type
    hint = condition.hint or kind.hint.replace("POOL", subject.removeprefix("pool/"))
    return Finding(kind, kind.severity, subject, condition.cause, hint)
