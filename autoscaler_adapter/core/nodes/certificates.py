"""How far a machine without a Node got: a kubelet trades its token for a client certificate."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from autoscaler_adapter.core.model.change import ChangeBuilder
from autoscaler_adapter.core.model.join import JoinMethod
from autoscaler_adapter.core.model.limits import MACHINES_PER_WRITE, MAX_NAME_BYTES
from autoscaler_adapter.core.model.machine import Machine
from autoscaler_adapter.core.model.pool import Change, Pool
from autoscaler_adapter.core.model.spec import PoolSpec
from autoscaler_adapter.util.text import clip, printable


@dataclass(frozen=True, slots=True)
class CertificateRequest:
    name: str
    user: str
    conditions: frozenset[str] = frozenset()
    issued: bool = False

    def __str__(self) -> str:
        if self.issued:
            state = "was granted"
        elif "Denied" in self.conditions:
            state = "was denied"
        elif "Failed" in self.conditions:
            state = "has failed"
        else:
            state = "waits to be signed" if "Approved" in self.conditions else "waits for approval"
        return f"its certificate request {clip(printable(self.name), MAX_NAME_BYTES)} {state}"


def to_explain(pool: Pool) -> Iterator[Machine]:
    if not pool.corruption:
        yield from (m for m in pool.machines.unsettled if m.unregistered and m.tokens)


def record_requests(
    pool: Pool, now: float, *, spec: PoolSpec, requests: Sequence[CertificateRequest] | None
) -> Change | None:
    """`requests` is oldest first, or None if they cannot be listed."""
    latest = {request.user: request for request in requests or ()}
    # k3s and RKE2 get their certificates elsewhere, and a script may.
    expected = requests is not None and spec.join and spec.join.method is JoinMethod.KUBEADM

    def fact(machine: Machine) -> str:
        for token in machine.tokens:
            if request := latest.get(f"system:bootstrap:{token.id}"):
                return str(request)
        return "the cluster has no certificate request from it" if expected else ""

    builder = ChangeBuilder(pool, now)
    news = ((m, text) for m in to_explain(pool) if (text := fact(m)) != m.certificate_request)
    for machine, text in islice(news, MACHINES_PER_WRITE):
        what = text or "no certificate request is known"
        builder.put(replace(machine, certificate_request=text), what)
    return builder.change("node")
