"""`pause`, and `resume`, which undoes it."""

from functools import partial

from autoscaler_adapter.cli.operate import operate
from autoscaler_adapter.cli.options import DEFAULT_CONFIG, ConfigFile, Format, Output, Pool
from autoscaler_adapter.core.requests import operator


def pause(
    pool: Pool, config_file: ConfigFile = DEFAULT_CONFIG, output: Output = Format.TEXT
) -> None:
    """Hold a pool at its size, with no write to its backend."""
    operate(config_file, pool, partial(operator.set_paused, paused=True), output, needs_spec=False)


def resume(
    pool: Pool, config_file: ConfigFile = DEFAULT_CONFIG, output: Output = Format.TEXT
) -> None:
    """End a pause."""
    operate(config_file, pool, partial(operator.set_paused, paused=False), output, needs_spec=False)
