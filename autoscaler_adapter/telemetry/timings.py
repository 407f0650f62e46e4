"""How long things take, and how they fail.

prometheus-client's own instruments take two locks for each observation. These are touched by the
event loop alone, so they need none.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial

# The autoscaler gives up on a call after 5 s, and on a machine after 15 minutes.
_RPC_BOUNDS = (0.0001, 0.001, 0.005, 0.025, 0.1, 0.25, 1.0, 2.5, 5.0)
_DRIVER_BOUNDS = (0.1, 0.5, 1.0, 2.5, 10.0, 30.0, 60.0, 300.0, 900.0)
START_BOUNDS = (5.0, 15.0, 30.0, 60.0, 90.0, 120.0, 180.0, 300.0, 600.0, 900.0)


class Timings:
    __slots__ = ("bounds", "counts", "errors", "seconds")

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)  # the last is for what is above every bound
        self.seconds = 0.0
        self.errors: Counter[str] = Counter()

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(self.bounds, seconds)] += 1
        self.seconds += seconds


rpcs: defaultdict[str, Timings] = defaultdict(partial(Timings, _RPC_BOUNDS))
"""By method."""

driver_calls: defaultdict[str, defaultdict[str, Timings]] = defaultdict(
    lambda: defaultdict(partial(Timings, _DRIVER_BOUNDS))
)
"""By pool, then by verb."""
