"""What the config says about a pool. It bounds the pool's size, and never sets it."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Taint:
    key: str
    value: str
    effect: str


@dataclass(frozen=True, slots=True)
class Template:
    """The Node that a new machine will be. Resources are Kubernetes quantities."""

    capacity: Mapping[str, str] = field(default_factory=dict)
    allocatable: Mapping[str, str] = field(default_factory=dict)
    labels: Mapping[str, str] = field(default_factory=dict)
    taints: tuple[Taint, ...] = ()
    arch: str = "amd64"
    gpu_type: str = ""


@dataclass(frozen=True, slots=True)
class Options:
    """Overrides of the autoscaler's own flags. Times are in seconds; None keeps the flag."""

    scale_down_utilization_threshold: float | None = None
    scale_down_gpu_utilization_threshold: float | None = None
    scale_down_unneeded_time: float | None = None
    scale_down_unready_time: float | None = None
    max_node_provision_time: float | None = None
    zero_or_max_node_scaling: bool | None = None
    ignore_daemon_sets_utilization: bool | None = None


@dataclass(frozen=True, slots=True)
class Timeouts:
    """In seconds, from the request, from the machine running, and from the delete request."""

    # The autoscaler gives up after 15 minutes, and from 1.35 backs off only if we failed it first.
    create: float = 14 * 60.0
    join: float = 5 * 60.0
    delete: float = 15 * 60.0


@dataclass(frozen=True, slots=True)
class PoolSpec:
    name: str
    min: int
    max: int
    paused: bool = False
    lost_after: float = 30.0
    timeouts: Timeouts = Timeouts()
    template: Template = field(default_factory=Template)
    price_per_hour: float | None = None
    options: Options | None = None
