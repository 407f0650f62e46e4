"""Reading a Lease in the adapter's own namespace, and giving it to another holder."""

import asyncio
from dataclasses import dataclass, field
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

from autoscaler_adapter.kube.client import TIMEOUT, Kube, explained


@dataclass(frozen=True, slots=True)
class KubeLease:
    name: str
    holder: str = ""  # empty if it is free, or has not been created
    document: dict[str, Any] = field(default_factory=dict)


async def read_lease(kube: Kube, name: str, timeout: float = TIMEOUT) -> KubeLease:
    with explained(f"get the Lease {kube.namespace}/{name}"):
        async with asyncio.timeout(timeout):
            response = await kube.http.get(_path(kube, name))
        if response.status_code == HTTPStatus.NOT_FOUND:
            return KubeLease(name)
        document = response.raise_for_status().json()
    return KubeLease(name, document.get("spec", {}).get("holderIdentity", ""), document)


async def give_lease(kube: Kube, lease: KubeLease, holder: str) -> bool:
    """False if the Lease has changed since it was read."""
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    spec = lease.document["spec"] | {
        "holderIdentity": holder,
        "acquireTime": now,
        "renewTime": now,
        "leaseTransitions": lease.document["spec"].get("leaseTransitions", 0) + 1,
    }
    with explained(f"update the Lease {kube.namespace}/{lease.name}"):
        async with asyncio.timeout(TIMEOUT):
            changed = lease.document | {"spec": spec}
            response = await kube.http.put(_path(kube, lease.name), json=changed)
        if response.status_code == HTTPStatus.CONFLICT:
            return False
        response.raise_for_status()
    return True


def _path(kube: Kube, name: str) -> str:
    namespace = quote(kube.namespace, safe="")
    return f"apis/coordination.k8s.io/v1/namespaces/{namespace}/leases/{name}"
