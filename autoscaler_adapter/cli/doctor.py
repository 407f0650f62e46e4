"""`doctor`: why nothing is scaling."""

from collections import Counter
from collections.abc import Iterator
from typing import Annotated

import typer

from autoscaler_adapter.cli import options
from autoscaler_adapter.cli.json_output import calls_json
from autoscaler_adapter.cli.options import DEFAULT_CONFIG, ConfigFile, Format, Output, seconds
from autoscaler_adapter.cli.output import Part, indented, plain, show, show_json, table, text
from autoscaler_adapter.cli.status_text import calls_table
from autoscaler_adapter.core.model.conditions import Severity
from autoscaler_adapter.doctor.findings import Report
from autoscaler_adapter.util.text import counted

_STYLES = {Severity.PROBLEM: "bold red", Severity.WARNING: "yellow", Severity.NOTE: "dim"}
_INDENT = 9


@options.on_event_loop
async def doctor(
    timeout: Annotated[
        float,
        typer.Option(
            metavar="DURATION", parser=seconds, help="How long to wait for what does not answer."
        ),
    ] = "20s",  # type: ignore[assignment]  # the parser reads the default too
    config_file: ConfigFile = DEFAULT_CONFIG,
    output: Output = Format.TEXT,
) -> None:
    """Say what is wrong and what to do, worst first. It changes nothing."""
    from autoscaler_adapter.doctor.run import run_checks

    if not timeout:
        raise options.UsageError("nothing answers in no time", "give a --timeout such as 20s")
    report = await run_checks(config_file, timeout)
    if output is Format.JSON:
        show_json(_as_json(report))
    else:
        show(*_as_text(report))
    if not report.ok:
        raise typer.Exit(options.FAILED)


def _as_json(report: Report) -> object:
    findings = [
        {
            "check": finding.check,
            "severity": finding.severity,
            "subject": finding.subject,
            "message": finding.message,
            "cure": finding.hint or None,
        }
        for finding in report.findings
    ]
    steps = [{"pool": pool, "steps": steps} for pool, steps in report.next_steps.items()]
    calls = calls_json(report.calls, report.now)
    return {"ok": report.ok, "findings": findings, "calls": calls, "next": steps}


def _as_text(report: Report) -> Iterator[Part]:
    for finding in report.findings:
        severity = plain(finding.severity.ljust(_INDENT), _STYLES[finding.severity])
        yield plain("") + severity + plain(finding.check, "bold") + plain(f"  {finding.subject}")
        yield indented(text(finding.message), _INDENT)
        if finding.hint:
            yield indented(plain("To do: ") + text(finding.hint), _INDENT)
        yield ""
    if report.calls:
        yield from (calls_table(report.calls, report.now), "")
    if due := report.next_steps.items():
        rows = [(pool, text(step)) for pool, steps in due for step in steps or ["nothing"]]
        yield from (table(["POOL", "WHAT SERVE WOULD DO NEXT"], rows), "")
    counts = Counter(finding.severity for finding in report.findings)
    totals = (counted(counts[kind], kind) for kind in (Severity.PROBLEM, Severity.WARNING))
    yield plain(", ".join(totals) + ".")
