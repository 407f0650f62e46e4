"""`check`: the config as `serve` would understand it."""

from autoscaler_adapter.cli.options import DEFAULT_CONFIG, ConfigFile, Format, Output
from autoscaler_adapter.cli.output import redacted, show_json, tell
from autoscaler_adapter.util.text import counted


def check(config_file: ConfigFile = DEFAULT_CONFIG, output: Output = Format.TEXT) -> None:
    """Validate the config, print it resolved, and warn of likely mistakes."""
    import yaml

    from autoscaler_adapter.config import load
    from autoscaler_adapter.config.display import resolved
    from autoscaler_adapter.config.warnings import config_warnings
    from autoscaler_adapter.drivers.registry import settings_model

    config = load(config_file, driver_model=settings_model)
    if config.grpc.tls:
        from autoscaler_adapter.rpc.tls import read_certificates

        read_certificates(config, config.grpc.tls)
    understood = resolved(config, settings_model)
    warnings = [warning.describe(config_file) for warning in config_warnings(config)]
    if output is Format.JSON:
        show_json({"config": understood, "warnings": warnings})
        return
    print(yaml.safe_dump(redacted(understood), sort_keys=False), end="", flush=True)
    for warning in warnings:
        tell(f"warning: {warning}")
    pools = counted(len(config.specs), "pool")
    tell(f"{config_file} is valid: {pools}, {counted(len(warnings), 'warning')}.")
