"""What a checkup has found so far."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from autoscaler_adapter.core.model.conditions import Severity
from autoscaler_adapter.doctor.findings import Finding
from autoscaler_adapter.telemetry import redact
from autoscaler_adapter.util.text import clip


@dataclass(slots=True)
class Report:
    findings: list[Finding] = field(default_factory=list)
    next_steps: dict[str, Sequence[str]] = field(default_factory=dict)  # by pool, where known

    @property
    def ok(self) -> bool:
        return all(finding.severity is not Severity.PROBLEM for finding in self.findings)

    def add(self, findings: Iterable[Finding]) -> None:
        self.findings.extend(findings)

    @contextmanager
    def checking(self, subject: str) -> Iterator[None]:
        """A check that breaks must neither hide the others nor pass for a clean one."""
        try:
            yield
        except Exception as error:
            message = clip(redact(f"a check broke: {type(error).__name__}: {error}"))
            hint = "this is a bug in autoscaler-adapter; please report it"
            self.add([Finding("NotChecked", Severity.PROBLEM, subject, message, hint)])
