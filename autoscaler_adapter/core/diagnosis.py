"""Findings about the replicas, their certificates and the pools."""

from collections.abc import Iterator, Sequence

from autoscaler_adapter.core.cluster import Replica, cluster_conditions, last_refresh_at
from autoscaler_adapter.core.conditions import Condition, conditions
from autoscaler_adapter.core.duration import format_duration
from autoscaler_adapter.core.faults import ErrorKind, Fault
from autoscaler_adapter.core.findings import Finding, Severity
from autoscaler_adapter.core.listing import Listing
from autoscaler_adapter.core.pool import Pool
from autoscaler_adapter.core.spec import PoolSpec

_DAY = 86_400.0
_RENEW_WITHIN = 14 * _DAY
_URGENT_WITHIN = 3 * _DAY

_WARNINGS = frozenset(
    {"Abandoned", "BackingOff", "Busy", "Drift", "Oversized", "Paused", "RestartRequired"}
)
# The message of any other condition ends in its own cure.
_CURES = {
    "CreateFailing": "mend the cause at the backend; `status POOL` has each machine's error",
    "DeleteFailing": "mend the cause at the backend; the delete is repeated until it works",
    "BackendFailing": "mend the cause at the backend",
    "BackingOff": "wait; `history POOL` shows the failure or the removal",
    "Busy": "wait; the call is repeated when the backend is free",
    "ConfigInvalid": "mend the file, and try it with `check`; a restart would fail on it",
    "RestartRequired": "restart the replicas, one at a time",
}


def of_replicas(replicas: Sequence[Replica], leader: str | None, now: float) -> Iterator[Finding]:
    found = cluster_conditions(replicas, leader, now)
    yield from (_of_condition(condition, "cluster") for condition in found)
    alive = [replica for replica in replicas if replica.alive_until > now]
    silent = any(condition.type == "AutoscalerSilent" for condition in found)
    if alive and not silent and last_refresh_at(replicas) is None:
        cure = "start the cluster-autoscaler, with a cloud config that points here"
        message = "no autoscaler has called yet"
        yield Finding("AutoscalerSilent", Severity.WARNING, "cluster", message, cure)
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
    found.pop("ListFailing", None)  # `of_listing` knows more
    yield from (_of_condition(condition, subject) for condition in found.values())
    if spec is None or stored.paused(spec):
        return
    errors = (machine.error for machine in stored.machines.unsettled)
    if refused := next((e for e in errors if e and e.kind is ErrorKind.AUTH), None):
        cure = "give the driver's credentials the right to create and delete machines"
        yield Finding("CredentialsRefused", Severity.PROBLEM, subject, refused.message, cure)
    lowest, highest = fresh.bounds(spec)
    if lowest < highest <= fresh.desired_count:
        whose = "max in the config" if highest == spec.max else "the group's own maximum"
        message = f"it has {fresh.desired_count} of at most {highest}, so it cannot grow"
        cure = f"if pods are pending, raise {whose}"
        yield Finding("AtMax", Severity.WARNING, subject, message, cure)


def of_listing(stored: Pool, listing: Listing | Fault) -> Iterator[Finding]:
    """Our listing and that of `serve` may differ, since each has its own environment."""
    subject, theirs = f"pool/{stored.name}", stored.facts.list_error
    if isinstance(listing, Fault):
        only_here = stored.facts.listed and not theirs and not stored.damage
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
    cause, _, cure = text.rpartition("; ")
    return (cause, cure) if cause else (text, otherwise)


def roughly(seconds: float) -> str:
    unit = next((unit for unit in (_DAY, 3_600, 60) if seconds >= 2 * unit), 1)
    return format_duration(seconds // unit * unit)


def _cannot_list(pool: str, fault: Fault, aside: str) -> Finding:
    check, cure = "ListFailing", "check the backend, and the pool's driver keys"
    if fault.kind is ErrorKind.AUTH:
        check, cure = "CredentialsRefused", "renew the driver's credentials, or widen their rights"
    message = f"cannot list: {fault}{aside}"
    cure += f"; `test-driver {pool}` tries again"
    return Finding(check, Severity.PROBLEM, f"pool/{pool}", message, cure)


def _of_condition(condition: Condition, subject: str) -> Finding:
    severity = Severity.WARNING if condition.type in _WARNINGS else Severity.PROBLEM
    if cure := _CURES.get(condition.type):
        message, cure = condition.message, cure.replace("POOL", subject.removeprefix("pool/"))
    else:
        message, cure = cause_and_cure(condition.message, "read the log of `serve`")
    return Finding(condition.type, severity, subject, message, cure)
