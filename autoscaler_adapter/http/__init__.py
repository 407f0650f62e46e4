"""Probes and metrics, over plain HTTP."""
