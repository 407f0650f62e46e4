"""The cluster-autoscaler as Kubernetes shows it, and the findings about it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from autoscaler_adapter.core.model.conditions import Severity
from autoscaler_adapter.doctor.findings import Finding
from autoscaler_adapter.doctor.pools import roughly
from autoscaler_adapter.util.text import clip, counted

STATUS_NAME = "cluster-autoscaler-status"
DEFAULT_NAMESPACE = "kube-system"

_HOUR = 3_600.0
_RESTARTS_IN_A_LOOP = 3
_STALE_AFTER = 5 * 60.0
_FATAL = 255  # how klog ends a process, as it does on "lost master"
_STARTING = frozenset({"ContainerCreating", "PodInitializing"})


@dataclass(frozen=True, slots=True)
class Exit:
    reason: str
    code: int
    at: float | None
    message: str = ""


@dataclass(frozen=True, slots=True)
class Autoscaler:
    """One pod."""

    namespace: str
    name: str
    container: str
    service_account: str
    flags: Mapping[str, str]
    minor: int | None  # 30 for 1.30, if the image's tag tells
    restarts: int = 0
    last_exit: Exit | None = None
    waiting: str = ""  # why it is not running

    @property
    def subject(self) -> str:
        return f"pod/{self.namespace}/{self.name}"

    @property
    def home(self) -> str:
        """Where it keeps its lease and its status, which need not be where it runs."""
        return self.flags.get("namespace", DEFAULT_NAMESPACE)

    @property
    def status_name(self) -> str | None:
        wanted = self.enabled("write-status-configmap")
        return self.flags.get("status-config-map-name", STATUS_NAME) if wanted else None

    def enabled(self, flag: str) -> bool:
        """For a flag that is on by default."""
        return self.flags.get(flag, "").lower() not in ("false", "f", "0")


@dataclass(frozen=True, slots=True)
class Standing:
    """The autoscaler's view of the cluster, or of one pool."""

    health: str = ""
    scale_up: str = ""
    scale_down: str = ""
    error: str = ""


@dataclass(frozen=True, slots=True)
class Status:
    """Its status ConfigMap. Until its first loop ends, it has no view of the cluster."""

    written_at: float | None
    cluster: Standing
    pools: Mapping[str, Standing]
    message: str = ""


def of_pod(pod: Autoscaler, now: float) -> Iterator[Finding]:
    kubectl = f"kubectl -n {pod.namespace}"
    if pod.waiting:
        starting = pod.waiting in _STARTING
        yield Finding(
            "AutoscalerDown",
            Severity.WARNING if starting else Severity.PROBLEM,
            pod.subject,
            clip(f"it is not running: {pod.waiting}"),
            f"see `{kubectl} describe pod {pod.name}`",
        )
    if not pod.restarts:
        return
    message, last = f"it has restarted {counted(pod.restarts, 'time')}", pod.last_exit
    ago = now - last.at if last and last.at else 0.0
    hint = f"read `{kubectl} logs {pod.name} -c {pod.container} --previous`"
    if last:
        message += f", last {roughly(ago)} ago: {last.reason}, exit status {last.code}"
        message += f" ({last.message[-300:]})" if last.message else ""
        if last.reason == "OOMKilled":
            hint = "raise its memory limit"
        elif last.code == _FATAL and pod.enabled("leader-elect"):
            hint += (
                '; "lost master" means a slow API server, so run one replica with '
                "--leader-elect=false, or raise --leader-elect-renew-deadline and -lease-duration"
            )
    severity = Severity.WARNING if ago < 24 * _HOUR else Severity.NOTE
    if pod.restarts >= _RESTARTS_IN_A_LOOP and last and ago < _HOUR:
        severity = Severity.PROBLEM
    yield Finding("AutoscalerRestarts", severity, pod.subject, message, hint)


def of_status(status: Status, subject: str, pools: Sequence[str], now: float) -> Iterator[Finding]:
    age, cluster = now - (status.written_at or now), status.cluster
    said = f" ({clip(status.message)})" if status.message else ""
    if not cluster.health:
        yield Finding(
            "AutoscalerStalled",
            Severity.PROBLEM if age > _STALE_AFTER else Severity.WARNING,
            subject,
            f"as of {roughly(age)} ago, the autoscaler has not finished a loop{said}",
            "read its log; from 1.33 on, it waits for ever for a resource that it may not list",
        )
        return
    if age > _STALE_AFTER:  # and so is all else that it says
        message = f"the autoscaler last wrote its status {roughly(age)} ago"
        hint = "check that it runs, and read its log"
        yield Finding("AutoscalerStalled", Severity.PROBLEM, subject, message, hint)
        return
    message = (
        f"the cluster is {cluster.health}, scale-up is {cluster.scale_up or 'unknown'}, "
        f"scale-down is {cluster.scale_down or 'unknown'}{said}"
    )
    yield Finding("AutoscalerStatus", Severity.NOTE, subject, message)
    mend = "mend or delete the Nodes that are not Ready"
    if cluster.health == "Unhealthy":
        message = "too many Nodes are not Ready, so the autoscaler has stopped all scaling"
        yield Finding("AutoscalerUnhealthy", Severity.PROBLEM, "cluster", message, mend)
    for name in pools:
        pool = status.pools.get(name, Standing())
        if pool.health == "Unhealthy":
            message = "too many of its Nodes are missing or not Ready, so it is not scaled up"
            yield Finding("AutoscalerUnhealthy", Severity.PROBLEM, f"pool/{name}", message, mend)
        if pool.scale_up == "Backoff":
            why = f": {clip(pool.error)}" if pool.error else ""
            message = f"the autoscaler passes it over after a failed scale-up{why}"
            hint = f"see `history {name}`; by default it tries again after 5 to 30 minutes"
            yield Finding("AutoscalerBackoff", Severity.WARNING, f"pool/{name}", message, hint)
