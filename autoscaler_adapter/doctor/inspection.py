"""What `doctor` reads of the cluster. An access review is a question, and stores nothing."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import Any
from urllib.parse import quote

from autoscaler_adapter.doctor.autoscaler import Autoscaler, Status
from autoscaler_adapter.doctor.parsing import Json, autoscaler_in, real_node, status_in
from autoscaler_adapter.doctor.rbac import Permission
from autoscaler_adapter.doctor.templates import RealNode
from autoscaler_adapter.kube.client import Kube, explained

_PAGE = 500
_REVIEWS_AT_ONCE = 8
_REVIEWS = "/apis/authorization.k8s.io/v1/subjectaccessreviews"


class Inspection:
    """Each call returns by `deadline`, on the loop's clock, or raises `KubeError`."""

    def __init__(self, kube: Kube, deadline: float) -> None:
        self._http, self._deadline = kube.http, deadline
        self.namespace = kube.namespace

    async def nodes(self) -> list[RealNode]:
        with explained("list Nodes"):
            return [real_node(node) async for node in self._list("/api/v1/nodes")]

    async def autoscalers(self, namespace: str | None) -> list[Autoscaler]:
        """In one namespace, or in all."""
        scope = f"/namespaces/{quote(namespace, safe='')}" if namespace else ""
        with explained(f"list pods in {namespace or 'all namespaces'}"):
            pods = self._list(f"/api/v1{scope}/pods")
            return [found async for pod in pods if (found := autoscaler_in(pod))]

    async def status(self, namespace: str, name: str) -> Status | None:
        """None if it is in neither of the autoscaler's formats."""
        path = f"/api/v1/namespaces/{quote(namespace, safe='')}/configmaps/{quote(name, safe='')}"
        with explained(f"get the ConfigMap {namespace}/{name}"):
            return status_in(await self._request("GET", path))

    async def denied(self, pod: Autoscaler, permissions: Iterable[Permission]) -> list[Permission]:
        accounts = "system:serviceaccounts"
        who = {
            "user": f"system:serviceaccount:{pod.namespace}:{pod.service_account}",
            "groups": [accounts, f"{accounts}:{pod.namespace}", "system:authenticated"],
        }
        asked, denied = list(permissions), []
        with explained("create subjectaccessreviews"):
            for start in range(0, len(asked), _REVIEWS_AT_ONCE):
                batch = asked[start : start + _REVIEWS_AT_ONCE]
                reviews = (self._allowed(who, permission) for permission in batch)
                answers = await asyncio.gather(*reviews, return_exceptions=True)
                for permission, allowed in zip(batch, answers, strict=True):
                    if isinstance(allowed, BaseException):
                        raise allowed
                    if not allowed:
                        denied.append(permission)
        return denied

    async def _allowed(self, who: Json, permission: Permission) -> bool:
        what = {
            "verb": permission.verb,
            "group": permission.group,
            "resource": permission.resource,
            "subresource": permission.subresource,
            "namespace": permission.namespace,
            "name": permission.name,
        }
        review = {"spec": who | {"resourceAttributes": what}}
        return bool((await self._request("POST", _REVIEWS, json=review))["status"]["allowed"])

    async def _list(self, path: str) -> AsyncIterator[Json]:
        params: Json = {"limit": _PAGE}
        while True:
            page = await self._request("GET", path, params=params)
            for item in page["items"]:
                yield item
            if not (rest := page["metadata"].get("continue")):
                return
            params["continue"] = rest

    async def _request(self, method: str, path: str, **options: Any) -> Json:
        async with asyncio.timeout_at(self._deadline):
            response = await self._http.request(method, path, **options)
        body: Json = response.raise_for_status().json()
        return body
