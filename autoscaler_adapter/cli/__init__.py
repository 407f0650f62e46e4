"""The command line: one module for each command, with its arguments and its rendering.

`--help` and shell completion import all of them, so slow imports wait until a command runs.
"""

import sys
import traceback
from typing import Annotated

import typer

from autoscaler_adapter.cli import (
    check,
    doctor,
    forget,
    history,
    init,
    pause,
    remove,
    replace,
    scale,
    schema,
    serve,
    status,
    try_driver,
    verify,
)
from autoscaler_adapter.cli.options import BAD_USAGE, FAILED, PROGRAM, UsageError
from autoscaler_adapter.cli.output import tell
from autoscaler_adapter.core.model.errors import AdapterError

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(init.init)
app.command()(check.check)
app.command()(schema.schema)
app.command()(serve.serve)
app.command()(status.status)
app.command()(doctor.doctor)
app.command()(history.history)
app.command()(verify.verify)
# Without this, `scale POOL -1` would be told that there is no such option.
app.command(context_settings={"ignore_unknown_options": True})(scale.scale)
app.command()(remove.remove)
app.command()(replace.replace)
app.command()(pause.pause)
app.command()(pause.resume)
app.command()(forget.forget)
app.command("test-driver")(try_driver.try_driver)


@app.callback(invoke_without_command=True)
def _options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
    misplaced: Annotated[str | None, typer.Option("--config", "-c", hidden=True)] = None,
) -> None:
    """Let the Kubernetes cluster-autoscaler scale node pools on any infrastructure.

    Start with `init`, then `serve`.
    """
    if version:
        from importlib import metadata

        print(PROGRAM, metadata.version(PROGRAM))
        raise typer.Exit
    if misplaced is not None:
        raise UsageError(f"--config goes after the command, as in `{PROGRAM} status -c FILE`")


def main() -> None:
    """Run a command. Every failure leaves through here, so that it is redacted."""
    try:
        app(prog_name=PROGRAM)
    except AdapterError as error:
        from autoscaler_adapter.config import ConfigError

        tell(str(error) if isinstance(error, ConfigError) else f"error: {error}")
        sys.exit(BAD_USAGE if isinstance(error, ConfigError | UsageError) else FAILED)
    except Exception:
        tell(f"{traceback.format_exc()}error: this is a bug in {PROGRAM}; please report it")
        sys.exit(FAILED)
