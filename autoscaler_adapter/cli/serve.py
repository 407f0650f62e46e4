"""`serve`: the provider itself."""

import signal

from autoscaler_adapter.cli.options import DEFAULT_CONFIG, ConfigFile


def serve(config_file: ConfigFile = DEFAULT_CONFIG) -> None:
    """Answer the autoscaler and reconcile the pools."""
    # SIGHUP asks for a reload, and must not kill a replica that is still loading its modules.
    signal.signal(signal.SIGHUP, lambda *_: None)

    import uvloop

    from autoscaler_adapter import service
    from autoscaler_adapter.config.live import LiveConfig
    from autoscaler_adapter.drivers.registry import settings_model
    from autoscaler_adapter.telemetry import configure_logging

    configure_logging()
    uvloop.run(service.serve(LiveConfig(config_file, settings_model)))
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Python drops its handlers as it exits
