"""The cluster-autoscaler's status ConfigMap, and the findings about it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

import yaml

from autoscaler_adapter.core.model.conditions import Severity
from autoscaler_adapter.doctor.findings import Check, Finding, Json
from autoscaler_adapter.util.duration import roughly
from autoscaler_adapter.util.text import clip

_STALE_AFTER = 5 * 60.0
_WRITTEN_AT = "cluster-autoscaler.kubernetes.io/last-updated"
_GO_TIME = re.compile(r"(\S+ \d\d:\d\d:\d\d)\S* ([+-]\d{4})")
_TEXT_HEADING = "Cluster-autoscaler status at"
_TEXT_FIELD = re.compile(r"^\s*(Name|Health|ScaleUp|ScaleDown): +(\S+)", re.MULTILINE)


@dataclass(frozen=True, slots=True)
class View:
    """The autoscaler's view of the cluster, or of one pool."""

    health: str = ""
    scale_up: str = ""
    scale_down: str = ""
    error: str = ""


@dataclass(frozen=True, slots=True)
class Status:
    """Until its first loop ends, the autoscaler has no view of the cluster."""

    written_at: float | None
    cluster: View
    pools: Mapping[str, View]
    message: str = ""


def of_status(status: Status, subject: str, pools: Sequence[str], now: float) -> Iterator[Finding]:
    age, cluster = now - (status.written_at or now), status.cluster
    said = f" ({clip(status.message)})" if status.message else ""
    if not cluster.health:
        yield Check.AUTOSCALER_STALLED.found(
            subject,
            f"as of {roughly(age)} ago, the autoscaler has not finished a loop{said}",
            "read its log; from 1.33 on, it waits for ever for a resource that it may not list",
            Severity.PROBLEM if age > _STALE_AFTER else Severity.WARNING,
        )
        return
    if age > _STALE_AFTER:  # then the rest of it is stale too
        message = f"the autoscaler last wrote its status {roughly(age)} ago"
        hint = "check that it runs, and read its log"
        yield Check.AUTOSCALER_STALLED.found(subject, message, hint)
        return
    message = (
        f"the cluster is {cluster.health}, scale-up is {cluster.scale_up or 'unknown'}, "
        f"scale-down is {cluster.scale_down or 'unknown'}{said}"
    )
    yield Check.AUTOSCALER_STATUS.found(subject, message)
    repair = "repair or delete the Nodes that are not Ready"
    if cluster.health == "Unhealthy":
        message = "too many Nodes are not Ready, so the autoscaler has stopped all scaling"
        yield Check.AUTOSCALER_UNHEALTHY.found("cluster", message, repair)
    for name in pools:
        pool = status.pools.get(name, View())
        if pool.health == "Unhealthy":
            message = "too many of its Nodes are missing or not Ready, so it is not scaled up"
            yield Check.AUTOSCALER_UNHEALTHY.found(f"pool/{name}", message, repair)
        if pool.scale_up == "Backoff":
            why = f": {clip(pool.error)}" if pool.error else ""
            message = f"the autoscaler passes it over after a failed scale-up{why}"
            hint = f"see `history {name}`; by default it tries again after 5 to 30 minutes"
            yield Check.AUTOSCALER_BACKOFF.found(f"pool/{name}", message, hint)


def status_in(config_map: Json) -> Status | None:
    """It is text up to 1.29, and YAML from 1.30."""
    text = config_map.get("data", {}).get("status", "")
    written_at = None
    if found := _GO_TIME.match(config_map["metadata"].get("annotations", {}).get(_WRITTEN_AT, "")):
        with suppress(ValueError):
            written_at = datetime.fromisoformat(found[1] + found[2]).timestamp()
    if text.startswith(_TEXT_HEADING):
        return _text_status(text, written_at)
    try:
        return _yaml_status(yaml.load(text, yaml.BaseLoader), written_at)
    except (yaml.YAMLError, AttributeError, KeyError, TypeError):
        return None


def _text_status(text: str, written_at: float | None) -> Status:
    sections: dict[str, dict[str, str]] = {"": {}}
    current = sections[""]
    for field, value in _TEXT_FIELD.findall(text):
        if field == "Name":
            current = sections[value] = {}
        else:
            current[field] = value
    views = {
        name: View(*(fields.get(key, "") for key in ("Health", "ScaleUp", "ScaleDown")))
        for name, fields in sections.items()
    }
    cluster = views.pop("")
    message = "" if cluster.health else text.partition("\n")[2].strip()
    return Status(written_at, cluster, views, message)


def _yaml_status(status: Json, written_at: float | None) -> Status:
    phase = status["autoscalerStatus"]
    cluster = _view(status.get("clusterWide", {}))
    pools = {group["name"]: _view(group) for group in status.get("nodeGroups", ())}
    message = status.get("message") or ("" if cluster.health else phase)
    return Status(written_at, cluster, pools, str(message))


def _view(part: Json) -> View:
    health, up, down = (part.get(key, {}) for key in ("health", "scaleUp", "scaleDown"))
    backoff = up.get("backoffInfo", {})
    error = ": ".join(filter(None, (backoff.get("errorCode"), backoff.get("errorMessage"))))
    return View(health.get("status", ""), up.get("status", ""), down.get("status", ""), error)
