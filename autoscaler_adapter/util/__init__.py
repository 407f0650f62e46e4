"""Durations, quantities, text and backoff. Nothing here knows about pools or machines."""
