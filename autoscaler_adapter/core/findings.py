"""What `doctor` has to say, and in which order."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from autoscaler_adapter.core.conditions import POOL_CONDITIONS

CHECKS = (
    "MongoUnavailable",
    "NoReconciler",
    "CertificateInvalid",
    "AutoscalerDown",
    "AutoscalerForbidden",
    "AutoscalerRestarts",
    "AutoscalerSilent",
    "AutoscalerStalled",
    "AutoscalerUnhealthy",
    "CredentialsRefused",
    "CertificateExpiring",
    "KubernetesUnavailable",
    "ConfigInvalid",
    *POOL_CONDITIONS,
    "TemplateMismatch",
    "AutoscalerBackoff",
    "AtMax",
    "BackendRisk",
    "RestartRequired",
    "AutoscalerStatus",
    "NotChecked",
)
"""What stops every pool comes before what stops one, and a cause before its symptom."""


class Severity(StrEnum):
    PROBLEM = "problem"  # scaling is broken, or soon will be
    WARNING = "warning"  # it may be meant, or may pass
    NOTE = "note"


@dataclass(frozen=True, slots=True)
class Finding:
    check: str
    severity: Severity
    subject: str
    message: str
    cure: str = ""


def not_checked(subject: str, what: str, why: object, cure: str = "") -> Finding:
    return Finding("NotChecked", Severity.NOTE, subject, f"{what}: {why}", cure)


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    def rank(finding: Finding) -> tuple[int, int, str]:
        # A newer replica may report a condition that has no place here.
        place = CHECKS.index(finding.check) if finding.check in CHECKS else len(CHECKS)
        return list(Severity).index(finding.severity), place, finding.subject

    return sorted(dict.fromkeys(findings), key=rank)
