"""From the API's objects to the values that `doctor` judges."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any

import yaml

from autoscaler_adapter.core.model.spec import Taint, Template
from autoscaler_adapter.doctor.autoscaler import Autoscaler, Exit, Standing, Status
from autoscaler_adapter.doctor.templates import RealNode

Json = dict[str, Any]

_TAG = re.compile(r":v?1\.(\d+)[^/:@]*(?:@.*)?$")
_WRITTEN_AT = "cluster-autoscaler.kubernetes.io/last-updated"
_GO_TIME = re.compile(r"(\S+ \d\d:\d\d:\d\d)\S* ([+-]\d{4})")
_TEXT_HEADING = "Cluster-autoscaler status at"
_TEXT_FIELD = re.compile(r"^\s*(Name|Health|ScaleUp|ScaleDown): +(\S+)", re.MULTILINE)


def real_node(node: Json) -> RealNode:
    spec, status = node.get("spec", {}), node.get("status", {})
    conditions = {c["type"]: c["status"] for c in status.get("conditions", ())}
    taints = (Taint(t["key"], t.get("value", ""), t["effect"]) for t in spec.get("taints", ()))
    shape = Template(
        capacity=status.get("capacity", {}),
        allocatable=status.get("allocatable", {}),
        labels=node["metadata"].get("labels", {}),
        taints=tuple(taints),
    )
    ready = conditions.get("Ready") == "True"
    return RealNode(node["metadata"]["name"], spec.get("providerID", ""), ready, shape)


def autoscaler_in(pod: Json) -> Autoscaler | None:
    """The autoscaler that this pod runs for an external provider, unless the pod is done with."""
    metadata, spec, status = pod["metadata"], pod["spec"], pod.get("status", {})
    if metadata.get("deletionTimestamp") or status.get("phase") in ("Failed", "Succeeded"):
        return None
    for container in spec["containers"]:
        flags = dict(_flags(container, metadata["namespace"]))
        if flags.get("cloud-provider") != "externalgrpc":
            continue
        states = {state["name"]: state for state in status.get("containerStatuses", ())}
        state = states.get(container["name"], {})
        tag = _TAG.search(container.get("image", ""))
        return Autoscaler(
            namespace=metadata["namespace"],
            name=metadata["name"],
            container=container["name"],
            service_account=spec.get("serviceAccountName") or "default",
            flags=flags,
            minor=int(tag[1]) if tag else None,
            restarts=state.get("restartCount", 0),
            last_exit=_last_exit(state),
            waiting=_waiting(status, state.get("state", {})),
        )
    return None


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


def _flags(container: Json, namespace: str) -> Iterator[tuple[str, str]]:
    line = " ".join([*container.get("command", ()), *container.get("args", ())])
    for variable in container.get("env", ()):
        field = variable.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath")
        if value := namespace if field == "metadata.namespace" else variable.get("value"):
            line = line.replace(f"$({variable['name']})", value)
    for name, value in re.findall(r"(?<!\S)--([\w-]+)(?:(?:=| +(?!-))(\S*))?", line):
        yield name, value.strip("'\"")


def _last_exit(container: Json) -> Exit | None:
    for key in ("state", "lastState"):
        if ended := container.get(key, {}).get("terminated"):
            at = ended.get("finishedAt")
            return Exit(
                ended.get("reason", "Error"),
                ended["exitCode"],
                datetime.fromisoformat(at).timestamp() if at else None,
                ended.get("message", "").strip(),
            )
    return None


def _waiting(pod_status: Json, state: Json) -> str:
    if "running" in state:
        return ""
    if state:
        return str(state.get("waiting", {}).get("reason", "it has exited"))
    for condition in pod_status.get("conditions", ()):
        if condition["type"] == "PodScheduled" and condition["status"] == "False":
            return f"{condition.get('reason', 'Pending')} ({condition.get('message', 'no node')})"
    return "Pending"


def _text_status(text: str, written_at: float | None) -> Status:
    sections: dict[str, dict[str, str]] = {"": {}}
    current = sections[""]
    for field, value in _TEXT_FIELD.findall(text):
        if field == "Name":
            current = sections[value] = {}
        else:
            current[field] = value
    standings = {
        name: Standing(*(fields.get(key, "") for key in ("Health", "ScaleUp", "ScaleDown")))
        for name, fields in sections.items()
    }
    cluster = standings.pop("")
    message = "" if cluster.health else text.partition("\n")[2].strip()
    return Status(written_at, cluster, standings, message)


def _yaml_status(status: Json, written_at: float | None) -> Status:
    phase = status["autoscalerStatus"]
    cluster = _standing(status.get("clusterWide", {}))
    pools = {group["name"]: _standing(group) for group in status.get("nodeGroups", ())}
    message = status.get("message") or ("" if cluster.health else phase)
    return Status(written_at, cluster, pools, str(message))


def _standing(part: Json) -> Standing:
    health, up, down = (part.get(key, {}) for key in ("health", "scaleUp", "scaleDown"))
    backoff = up.get("backoffInfo", {})
    error = ": ".join(filter(None, (backoff.get("errorCode"), backoff.get("errorMessage"))))
    return Standing(health.get("status", ""), up.get("status", ""), down.get("status", ""), error)
