"""`doctor`: why nothing is scaling."""

from typing import Annotated

import typer

from autoscaler_adapter.cli.options import (
    DEFAULT_CONFIG,
    FAILED,
    ConfigFile,
    Format,
    Output,
    UsageError,
    seconds,
)


def doctor(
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
    from autoscaler_adapter.cli.views.doctor import show_report
    from autoscaler_adapter.doctor.run import check_up

    if not timeout:
        raise UsageError("nothing answers in no time; give a --timeout such as 20s")
    report = check_up(config_file, timeout)
    show_report(report, output)
    if not report.ok:
        raise typer.Exit(FAILED)
