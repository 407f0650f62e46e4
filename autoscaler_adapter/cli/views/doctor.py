"""The findings of `doctor`, as JSON and as text."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from rich.console import RenderableType
from rich.padding import Padding
from rich.text import Text

from autoscaler_adapter.cli.options import Format
from autoscaler_adapter.cli.output import show, show_json, table, text
from autoscaler_adapter.core.model.conditions import Severity
from autoscaler_adapter.doctor.findings import Finding, worst_first
from autoscaler_adapter.doctor.report import Report
from autoscaler_adapter.util.text import counted

_STYLES = {Severity.PROBLEM: "bold red", Severity.WARNING: "yellow", Severity.NOTE: "dim"}
_INDENT = 9


def show_report(report: Report, output: Format) -> None:
    findings = worst_first(report.findings)
    if output is Format.TEXT:
        show(*_as_text(findings, report.next_steps))
        return
    steps = [{"pool": pool, "steps": steps} for pool, steps in report.next_steps.items()]
    show_json({"ok": report.ok, "findings": [*map(_as_json, findings)], "next": steps})


def _as_json(finding: Finding) -> object:
    return {
        "check": finding.check,
        "severity": finding.severity,
        "subject": finding.subject,
        "message": finding.message,
        "cure": finding.hint or None,
    }


def _as_text(
    findings: Sequence[Finding], next_steps: Mapping[str, Sequence[str]]
) -> Iterator[RenderableType]:
    for finding in findings:
        severity = text(finding.severity.ljust(_INDENT), _STYLES[finding.severity])
        yield Text.assemble(severity, text(finding.check, "bold"), text(f"  {finding.subject}"))
        for line in filter(None, (finding.message, finding.hint and f"To do: {finding.hint}")):
            yield Padding.indent(text(line), _INDENT)
        yield ""
    if next_steps:
        rows = [(pool, step) for pool, steps in next_steps.items() for step in steps or ["nothing"]]
        yield from (table(["POOL", "WHAT SERVE WOULD DO NEXT"], rows), "")
    counts = Counter(finding.severity for finding in findings)
    totals = (counted(counts[kind], kind) for kind in (Severity.PROBLEM, Severity.WARNING))
    yield text(", ".join(totals) + ".")
