"""Every metric: its name, kind, labels and meaning."""

from collections.abc import Iterable
from itertools import accumulate

from prometheus_client import Metric

from autoscaler_adapter.telemetry.timings import Timings

PREFIX = "autoscaler_adapter_"

# Each has the label `cluster` too.
FAMILIES: dict[str, tuple[str, tuple[str, ...], str]] = {
    "build_info": ("gauge", ("version",), "Always 1."),
    "leader": ("gauge", (), "1 if this replica holds the lease, and so reconciles."),
    "mongodb_up": ("gauge", (), "1 if this replica's snapshot is following MongoDB."),
    "last_refresh_timestamp_seconds": (
        "gauge",
        (),
        "When this replica last answered the autoscaler's Refresh; 0 if never.",
    ),
    "certificate_expiry_timestamp_seconds": (
        "gauge",
        (),
        "When the first of the TLS certificates in use ends.",
    ),
    "cluster_condition": ("gauge", ("type",), "1 for each condition that this replica reports."),
    "abandoned_machines": ("gauge", (), "Machines in pools that have left the config."),
    "pool_machines": ("gauge", ("pool", "phase"), "Machines in each phase."),
    "pool_desired_machines": ("gauge", ("pool",), "The desired count."),
    "pool_min_machines": ("gauge", ("pool",), "The lower bound in force."),
    "pool_max_machines": ("gauge", ("pool",), "The upper bound in force."),
    "pool_converged": ("gauge", ("pool",), "1 if the backend has what is wanted, with no fault."),
    "pool_condition": ("gauge", ("pool", "type"), "1 for each condition that the pool has."),
    "pool_longest_wait_seconds": (
        "gauge",
        ("pool",),
        "The longest that a machine has been in its phase, other than running.",
    ),
    "machine_start_duration_seconds": (
        "histogram",
        ("pool",),
        "Time from the request for a machine until it is listed as running.",
    ),
    "machine_failures_total": ("counter", ("pool", "kind"), "Machines that never came up."),
    "rpc_duration_seconds": ("histogram", ("method",), "Time taken to answer a call."),
    "rpc_errors_total": ("counter", ("method", "code"), "Calls that were not answered with OK."),
    "driver_call_duration_seconds": ("histogram", ("pool", "verb"), "Time taken by the backend."),
    "driver_errors_total": ("counter", ("pool", "verb", "kind"), "Backend calls that failed."),
}


class Page:
    """One scrape's samples. Label values are given in the order of the family's labels."""

    def __init__(self, cluster: str) -> None:
        self._cluster = cluster
        self._metrics = {
            name: Metric(PREFIX + name.removesuffix("_total"), meaning, kind)
            for name, (kind, _, meaning) in FAMILIES.items()
        }

    def add(self, name: str, value: float, *labels: str) -> None:
        self._metrics[name].add_sample(PREFIX + name, self._labels(name, labels), value)

    def add_histogram(self, name: str, timings: Timings, *labels: str) -> None:
        add, named = self._metrics[name].add_sample, self._labels(name, labels)
        bounds = (*map(str, timings.bounds), "+Inf")
        for bound, count in zip(bounds, accumulate(timings.counts), strict=True):
            add(f"{PREFIX}{name}_bucket", named | {"le": bound}, count)
        add(f"{PREFIX}{name}_count", named, sum(timings.counts))
        add(f"{PREFIX}{name}_sum", named, timings.seconds)

    def add_errors(self, name: str, timings: Timings, kinds: Iterable[str], *labels: str) -> None:
        """Zeros too: `increase()` misses the first error of a series that begins with it."""
        for kind in kinds:
            self.add(name, timings.errors[kind], *labels, kind)

    def collect(self) -> Iterable[Metric]:
        return [metric for metric in self._metrics.values() if metric.samples]

    def _labels(self, name: str, values: Iterable[str]) -> dict[str, str]:
        return dict(zip(FAMILIES[name][1], values, strict=True), cluster=self._cluster)
