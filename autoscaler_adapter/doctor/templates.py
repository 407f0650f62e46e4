"""The template check: whether a pool's real Nodes are what the autoscaler is told to expect."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from autoscaler_adapter.core.model.conditions import ConditionType, Severity
from autoscaler_adapter.core.model.machine import Machine
from autoscaler_adapter.core.model.pool import Pool
from autoscaler_adapter.core.model.spec import PoolSpec, Taint, Template
from autoscaler_adapter.core.requests.identity import NodeRef, identify
from autoscaler_adapter.doctor.autoscaler import Autoscaler
from autoscaler_adapter.doctor.findings import Finding, Json, of_condition
from autoscaler_adapter.util.quantity import parse_quantity
from autoscaler_adapter.util.text import some

# The kernel and the kubelet keep some of these, so they never match to the byte.
_APPROXIMATE = frozenset({"cpu", "memory", "ephemeral-storage", "pods"})
_TOLERANCE = Fraction(15, 100)
# Kubernetes, clouds and their agents put these on every Node, and few pods ask for them.
_AUTOMATIC = (
    "kubernetes.io",
    "k8s.io",
    "amazonaws.com",
    "aws.com",
    "k8s.aws",
    "cilium.io",
    "claudie.io",
    "exoscale.com",
    "exoscale.net",
    "hetzner.cloud",
    "k3s.io",
    "longhorn.io",
    "nvidia.com",
    "projectcalico.org",
)
# Exactly the taints that the autoscaler leaves out of a template, unless its flags name more.
_IGNORED_TAINTS = re.compile(
    r"""node\.kubernetes\.io/
        (not-ready|unreachable|unschedulable|network-unavailable|(memory|disk|pid)-pressure)
    | node\.cloudprovider\.kubernetes\.io/(uninitialized|shutdown)
    | (ignore|startup|status)-taint\.cluster-autoscaler\.kubernetes\.io/.*
    | cloud\.google\.com/impending-node-termination | NodeWithImpairedVolumes
    | ToBeDeletedByClusterAutoscaler | DeletionCandidateOfClusterAutoscaler""",
    re.VERBOSE,
)


@dataclass(frozen=True, slots=True)
class RealNode:
    name: str
    provider_id: str
    ready: bool
    shape: Template


class Match(NamedTuple):
    pool: str
    machine: Machine
    node: RealNode


@dataclass(frozen=True, slots=True)
class _Difference:
    about: str
    ours: str
    theirs: str
    serious: bool = True

    def __str__(self) -> str:
        return f"{self.about} is {self.ours} in the template and {self.theirs} on the Node"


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


def match_nodes(pools: Collection[Pool], nodes: Sequence[RealNode], now: float) -> list[Match]:
    """Leave out a Node that may be another machine's, or is left from one that has gone."""
    found = ((node, identify(pools, NodeRef(node.provider_id, node.name), now)) for node in nodes)
    return [
        Match(pool.name, machine, node)
        for node, identity in found
        if not identity.doubt and not identity.gone
        for pool, machine in identity.machines
        if machine.wanted and machine.provider_id
    ]


def of_provider_ids(pool: str, matches: Sequence[Match]) -> Iterator[Finding]:
    """An empty providerID is no mismatch, since `serve` fills it in."""
    if mismatched := sorted(
        f"the Node {node.name} has {node.provider_id!r} where the backend lists {m.provider_id!r}"
        for _, m, node in matches
        if node.provider_id not in ("", m.provider_id)
    ):
        mismatch = ConditionType.PROVIDER_ID_MISMATCH.because(some(mismatched, 2))
        yield of_condition(mismatch, f"pool/{pool}")


def of_template(
    spec: PoolSpec, matches: Sequence[Match], autoscalers: Sequence[Autoscaler]
) -> Iterator[Finding]:
    """A difference counts only if every Ready Node has it."""
    own = (node for _, machine, node in matches if node.provider_id == machine.provider_id)
    ready = sorted((node for node in own if node.ready), key=lambda node: node.name)
    if not ready:
        return
    shared = _differences(spec, ready[0].shape, autoscalers)
    for node in ready[1:]:
        about = {difference.about for difference in _differences(spec, node.shape, autoscalers)}
        shared = [difference for difference in shared if difference.about in about]
    if shared:
        # While a pool has Nodes, the autoscaler copies one of them instead.
        serious = spec.min == 0 and any(difference.serious for difference in shared)
        shared.sort(key=lambda difference: not difference.serious)
        yield Finding(
            ConditionType.TEMPLATE_MISMATCH,
            Severity.PROBLEM if serious else Severity.WARNING,
            f"pool/{spec.name}",
            f"its Nodes, such as {ready[0].name}, differ: {some([*map(str, shared)], 8)}",
            "make the pool's `node` key match them; scaling from zero relies on it",
        )


def _differences(
    spec: PoolSpec, real: Template, autoscalers: Sequence[Autoscaler]
) -> list[_Difference]:
    ours = spec.template
    taints = _taints(ours.taints, real.taints, autoscalers)
    return [*_resources(spec, real), *_labels(ours, real), *taints]


def _resources(spec: PoolSpec, real: Template) -> Iterator[_Difference]:
    ours = spec.template
    for name in sorted({*ours.capacity, *real.capacity}):
        promised, has = ours.capacity.get(name, "0"), real.capacity.get(name, "0")
        if name not in ours.capacity:
            # Every Node has storage, and only scaling from zero needs to know how much.
            needless = name == "ephemeral-storage" and spec.min > 0
            if not (needless or name.startswith("attachable-volumes-")) and parse_quantity(has):
                yield _Difference(name, "absent", has, serious=name.endswith("/gpu"))
        elif _apart(name, promised, has):
            yield _Difference(name, promised, has)
        elif name in _APPROXIMATE:
            promised, has = ours.allocatable[name], real.allocatable.get(name, has)
            if _apart(name, promised, has):
                yield _Difference(f"allocatable {name}", promised, has, serious=False)


def _apart(name: str, promised: str, has: str) -> bool:
    ours, theirs = parse_quantity(promised), parse_quantity(has)
    return abs(ours - theirs) > (max(ours, theirs) * _TOLERANCE if name in _APPROXIMATE else 0)


def _labels(ours: Template, real: Template) -> Iterator[_Difference]:
    for key in sorted({*ours.labels, *real.labels}):
        promised, has = ours.labels.get(key), real.labels.get(key)
        if promised != has and (promised is not None or not _automatic(key)):
            shown = ("absent" if value is None else repr(value) for value in (promised, has))
            yield _Difference(f"the label {key}", next(shown), next(shown), promised is not None)


def _automatic(key: str) -> bool:
    domain = "." + key.rpartition("/")[0]
    return any(domain.endswith(f".{known}") for known in _AUTOMATIC)


def _taints(
    ours: Sequence[Taint], real: Sequence[Taint], autoscalers: Sequence[Autoscaler]
) -> Iterator[_Difference]:
    for taint in (*ours, *real):
        if taint.effect == "PreferNoSchedule" or _IGNORED_TAINTS.fullmatch(taint.key):
            continue
        if any(autoscaler.ignores_taint(taint.key) for autoscaler in autoscalers):
            continue
        about = f"the taint {taint.key}{'=' if taint.value else ''}{taint.value}:{taint.effect}"
        if taint not in real:
            yield _Difference(about, "set", "absent")
        elif taint not in ours:
            yield _Difference(about, "absent", "set")
