"""Pools, machines and every decision about them: pure functions, no I/O, no clock."""
