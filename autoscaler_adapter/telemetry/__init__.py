"""What the process tells about itself: its log, with secrets redacted, and its metrics."""

from autoscaler_adapter.telemetry.logs import (
    MASK,
    configure_logging,
    redact,
    redact_tail,
    register_secret,
)

__all__ = ["MASK", "configure_logging", "redact", "redact_tail", "register_secret"]
