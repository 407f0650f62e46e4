"""`check`: the config as `serve` would understand it."""

import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from autoscaler_adapter.cli.options import (
    DEFAULT_CONFIG,
    ConfigFile,
    Format,
    Output,
    UsageError,
    require_known,
)
from autoscaler_adapter.cli.output import redacted, show_json, tell
from autoscaler_adapter.util.text import counted

if TYPE_CHECKING:
    from autoscaler_adapter.config import Config

UserDataOf = Annotated[
    str | None,
    typer.Option(
        "--user-data",
        metavar="POOL",
        help="Print the user data that this pool's next machine would get, with a dummy token.",
    ),
]


def check(
    config_file: ConfigFile = DEFAULT_CONFIG, output: Output = Format.TEXT, pool: UserDataOf = None
) -> None:
    """Validate the config, print it resolved, and warn of likely mistakes."""
    import yaml

    from autoscaler_adapter.cli.upcoming import upcoming_json, upcoming_lines
    from autoscaler_adapter.config import load
    from autoscaler_adapter.config.display import resolved
    from autoscaler_adapter.config.join_check import require_ca_files
    from autoscaler_adapter.config.warnings import config_warnings
    from autoscaler_adapter.drivers.abilities import (
        ability_warnings,
        described_pools,
        require_abilities,
    )
    from autoscaler_adapter.drivers.registry import settings_model

    config = load(config_file, driver_model=settings_model)
    require_abilities(config)
    if config.grpc.tls:
        from autoscaler_adapter.rpc.tls import read_certificates

        read_certificates(config, config.grpc.tls)
    require_ca_files(config)
    understood = resolved(config, settings_model)
    found = [*config_warnings(config, described_pools(config)), *ability_warnings(config)]
    warnings = [warning.describe(config_file) for warning in found]
    user_data = None if pool is None else _user_data(config, pool, redacted(understood))
    if output is Format.JSON:
        asked_for = {"userData": user_data} if user_data else {}
        upcoming = upcoming_json(config.specs.values(), time.time())
        times = {"upcoming": upcoming} if upcoming else {}
        show_json({"config": understood, "warnings": warnings} | times | asked_for)
        return
    print(user_data or yaml.safe_dump(redacted(understood), sort_keys=False), end="", flush=True)
    if user_data:
        tell(
            "note: the name, the token and the cluster's version are made up, "
            "and so is the CA's hash unless join.caFile is set"
        )
    for line in upcoming_lines(config.specs.values(), time.time()):
        tell(line)
    for warning in warnings:
        tell(f"warning: {warning}")
    pools = counted(len(config.specs), "pool")
    tell(f"{config_file} is valid: {pools}, {counted(len(warnings), 'warning')}.")


def _user_data(config: "Config", pool: str, shown: Any) -> str:
    from autoscaler_adapter.config.join_check import sample_user_data

    names = list(config.specs)
    require_known(pool, names, str(config.path))
    spec = config.specs[pool]
    if not spec.join:
        raise UsageError(f"the adapter makes no user data for {pool}", "give that pool `join`")
    keys = shown["pools"][names.index(pool)]
    return sample_user_data(pool, spec.join, spec.template, keys)
