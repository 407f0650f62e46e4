"""Logs, and the timings behind the metrics."""

from autoscaler_adapter.telemetry.logs import (
    MASK,
    configure_logging,
    redact,
    redact_tail,
    register_secret,
)

__all__ = ["MASK", "configure_logging", "redact", "redact_tail", "register_secret"]
