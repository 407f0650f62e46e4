"""The loops that make backends and Node objects match what is stored.

One replica holds the lease (`leader`). It runs a `worker` for each pool, which takes the steps of
the reconcile `sequence`, and a `controller` for each job in `kubernetes`.
"""
