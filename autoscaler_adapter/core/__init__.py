"""Every decision, as a pure function over immutable values: no I/O and no clock.

A decision takes a pool and the time, and returns a `Change` for the store to commit.
"""
