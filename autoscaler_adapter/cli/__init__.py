"""The command line. A command imports what is slow to load only once it runs."""

import sys
import traceback
from typing import Annotated

import typer

from autoscaler_adapter.cli import (
    check,
    doctor,
    history,
    init,
    operate,
    serve,
    status,
    try_driver,
    verify,
)
from autoscaler_adapter.cli.options import BAD_USAGE, FAILED, PROGRAM, UsageError
from autoscaler_adapter.core.model.errors import AdapterError

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    init.init,
    check.check,
    serve.serve,
    status.status,
    doctor.doctor,
    history.history,
    verify.verify,
    operate.scale,
    operate.remove,
    operate.pause,
    operate.resume,
    operate.forget,
):
    # Or `scale POOL -1` would be told that there is no such option.
    settings = {"ignore_unknown_options": command is operate.scale}
    app.command(context_settings=settings)(command)
app.command("test-driver")(try_driver.try_driver)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(PROGRAM, version(PROGRAM))
        raise typer.Exit


@app.callback()
def _options(
    _version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
    misplaced: Annotated[str | None, typer.Option("--config", "-c", hidden=True)] = None,
) -> None:
    """Let the Kubernetes cluster-autoscaler scale node pools on any infrastructure.

    Start with `init`, then `serve`.
    """
    if misplaced is not None:
        raise UsageError(f"--config goes after the command, as in `{PROGRAM} status -c FILE`")


def main() -> None:
    """Run a command. Every failure leaves through here, so that it is masked."""
    try:
        app(prog_name=PROGRAM)
    except Exception as error:
        from autoscaler_adapter.cli.output import tell
        from autoscaler_adapter.config import ConfigError

        if isinstance(error, ConfigError):
            tell(str(error))
            sys.exit(BAD_USAGE)
        if isinstance(error, AdapterError):
            tell(f"error: {error}")
        else:
            tell(f"{traceback.format_exc()}error: this is a bug in {PROGRAM}; please report it")
        sys.exit(BAD_USAGE if isinstance(error, UsageError) else FAILED)
