"""What `doctor` has to say, and in which order."""

from collections.abc import Iterable
from dataclasses import dataclass

from autoscaler_adapter.core.model.conditions import ConditionType, Severity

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
    *list(ConditionType)[5:],
    "TemplateMismatch",
    "AutoscalerBackoff",
    "AtMax",
    "BackendRisk",
    "RestartRequired",
    "AutoscalerStatus",
    "NotChecked",
)
"""What stops every pool comes before what stops one, and a cause before its symptom."""


@dataclass(frozen=True, slots=True)
class Finding:
    check: str
    severity: Severity
    subject: str
    message: str
    hint: str = ""


def not_checked(subject: str, what: str, why: object, hint: str = "") -> Finding:
    return Finding("NotChecked", Severity.NOTE, subject, f"{what}: {why}", hint)


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    def rank(finding: Finding) -> tuple[int, int, str]:
        # A newer replica may report a condition that has no place here.
        place = CHECKS.index(finding.check) if finding.check in CHECKS else len(CHECKS)
        return list(Severity).index(finding.severity), place, finding.subject

    return sorted(dict.fromkeys(findings), key=rank)
