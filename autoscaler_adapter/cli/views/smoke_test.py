"""The steps of `test-driver`, each shown as it ends."""

import asyncio
import logging
import sys
from pathlib import Path

import typer
import uvloop
from rich.text import Text

from autoscaler_adapter.cli.options import Format, UsageError, require_known
from autoscaler_adapter.cli.output import show, show_json, tell, text
from autoscaler_adapter.config import load
from autoscaler_adapter.drivers.smoke_test import SmokeTest, Step
from autoscaler_adapter.telemetry import configure_logging


def run_smoke_test(
    config_file: Path, pool: str, *, create: bool, confirmed: bool, output: Format
) -> bool:
    """Returns whether every step passed."""
    configure_logging(logging.ERROR)
    config = load(config_file)
    require_known(pool, list(config.specs), "the config")
    steps: list[Step] = []

    def report(step: Step) -> None:
        steps.append(step)
        if output is Format.TEXT:
            verdict = text("ok    ", "green") if step.ok else text("FAILED", "red")
            show(Text.assemble(verdict, text(f"  {step.name:<18}  {step.detail}")))

    smoke_test = SmokeTest(config, pool, report)
    # The question is asked between two runs of the loop, where Ctrl-C reaches it.
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as loop:
        try:
            listed = loop.run(smoke_test.list_pool())
            group = smoke_test.listing.group if smoke_test.listing else None
            if create and group:
                raise UsageError(
                    f"{pool} is a group, which has no scratch pool; leave out --create"
                )
            if create and listed:
                if not confirmed:
                    _confirm(smoke_test)
                loop.run(smoke_test.live_one_life())
        finally:
            loop.run(smoke_test.aclose())

    ok = all(step.ok for step in steps)
    warnings = [w for w in (*group.warnings, group.problem) if w] if group else []
    if output is Format.JSON:
        shown = [{"name": step.name, "ok": step.ok, "detail": step.detail} for step in steps]
        show_json({"pool": pool, "ok": ok, "steps": shown, "warnings": warnings})
    else:
        for warning in warnings:
            tell(f"warning: {warning}")
    return ok


def _confirm(smoke_test: SmokeTest) -> None:
    if not sys.stdin.isatty():
        raise UsageError(
            "--create makes a real machine, and there is no terminal to ask; add --yes"
        )
    question = f"Create and delete the real machine {smoke_test.machine}? It may cost money."
    typer.confirm(question, abort=True, err=True)
