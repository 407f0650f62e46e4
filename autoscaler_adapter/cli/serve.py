"""`serve`: the provider itself."""

from autoscaler_adapter.cli.options import DEFAULT_CONFIG, ConfigFile


def serve(config_file: ConfigFile = DEFAULT_CONFIG) -> None:
    """Answer the autoscaler and reconcile the pools."""
    import uvloop

    from autoscaler_adapter import service
    from autoscaler_adapter.config import load
    from autoscaler_adapter.drivers.registry import settings_model
    from autoscaler_adapter.telemetry import configure_logging

    configure_logging()
    uvloop.run(service.serve(load(config_file, driver_model=settings_model)))
