"""Logs, and the timings behind the metrics."""

from autoscaler_adapter.telemetry.logs import MASK, conceal, configure_logging, mask, mask_tail

__all__ = ["MASK", "conceal", "configure_logging", "mask", "mask_tail"]
