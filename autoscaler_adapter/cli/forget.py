"""`forget`: dropping an abandoned pool."""

from autoscaler_adapter.cli.operate import operate
from autoscaler_adapter.cli.options import DEFAULT_CONFIG, ConfigFile, Format, Output, Pool
from autoscaler_adapter.core.requests import operator


def forget(
    pool: Pool, config_file: ConfigFile = DEFAULT_CONFIG, output: Output = Format.TEXT
) -> None:
    """Drop the records of a pool that is out of the config. Its machines stay."""
    operate(config_file, pool, operator.forget, output)
