"""What a checkup has found so far."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from autoscaler_adapter.cli.options import PROGRAM
from autoscaler_adapter.core.findings import Finding, Severity
from autoscaler_adapter.core.text import clip
from autoscaler_adapter.telemetry import mask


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
            message = clip(mask(f"a check broke: {type(error).__name__}: {error}"))
            cure = f"this is a bug in {PROGRAM}; please report it"
            self.add([Finding("NotChecked", Severity.PROBLEM, subject, message, cure)])
