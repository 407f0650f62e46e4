"""The checks that need Kubernetes. What the adapter may not read is reported as not checked."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http import HTTPStatus

from autoscaler_adapter.config import KubernetesConfig
from autoscaler_adapter.core.model.conditions import Severity
from autoscaler_adapter.doctor import rbac
from autoscaler_adapter.doctor.autoscaler import DEFAULT_NAMESPACE, Autoscaler, of_pod, of_status
from autoscaler_adapter.doctor.findings import Finding, not_checked
from autoscaler_adapter.doctor.inspection import Inspection
from autoscaler_adapter.doctor.pools import cause_and_cure
from autoscaler_adapter.doctor.report import Report
from autoscaler_adapter.doctor.templates import RealNode
from autoscaler_adapter.kube.client import KubeError, connect

_POD = "the autoscaler's pod, rights and status"


async def inspect_cluster(
    config: KubernetesConfig, pools: Sequence[str], report: Report, deadline: float
) -> Sequence[RealNode]:
    """Add the findings about the autoscaler, and return the Nodes."""
    checks = _Checks(pools, report)
    with checks.attempt("kubernetes", "anything in Kubernetes"):
        async with connect(config, deadline - asyncio.get_running_loop().time()) as kube:
            inspection = Inspection(kube, deadline)
            await asyncio.gather(checks.read_nodes(inspection), checks.autoscaler(inspection))
    return checks.nodes


class _Checks:
    def __init__(self, pools: Sequence[str], report: Report) -> None:
        self._pools, self._report = pools, report
        self._failed = False
        self.nodes: Sequence[RealNode] = ()

    @contextmanager
    def attempt(self, subject: str, what: str) -> Iterator[None]:
        with self._report.checking(subject):
            try:
                yield
            except KubeError as error:
                cause, hint = cause_and_cure(str(error))
                if error.status == HTTPStatus.NOT_FOUND:
                    finding = not_checked(subject, what, "it has not been written")
                elif error.status == HTTPStatus.FORBIDDEN or self._failed:
                    finding = not_checked(subject, what, cause, hint)
                else:
                    self._failed = True
                    check = "KubernetesUnavailable"
                    finding = Finding(check, Severity.PROBLEM, "kubernetes", cause, hint)
                self._report.add([finding])

    async def read_nodes(self, inspection: Inspection) -> None:
        with self.attempt("kubernetes", "the pools' Nodes"):
            self.nodes = await inspection.nodes()

    async def autoscaler(self, inspection: Inspection) -> None:
        pods: Sequence[Autoscaler] = ()
        with self.attempt("kubernetes", _POD):
            pods = await self._find(inspection)
        for pod in pods:
            with self._report.checking(pod.subject):
                self._report.add(of_pod(pod, time.time()))
        # Replicas share their status and their account.
        for home, name in {(pod.home, pod.status_name) for pod in pods if pod.status_name}:
            await self._status(inspection, home, name)
        for pod in {(p.namespace, p.service_account, p.minor): p for p in pods}.values():
            await self._rights(inspection, pod)

    async def _find(self, inspection: Inspection) -> Sequence[Autoscaler]:
        searched, closed = [], []
        for namespace in dict.fromkeys((inspection.namespace, DEFAULT_NAMESPACE, None)):
            try:
                if pods := await inspection.autoscalers(namespace):
                    return pods
                searched.append(namespace or "any other namespace")
            except KubeError as error:
                if error.status != HTTPStatus.FORBIDDEN:
                    raise
                closed.append(namespace or "other namespaces")
        why = []
        if searched:
            why.append(f"no pod in {' or '.join(searched)} has --cloud-provider=externalgrpc")
        if closed:
            why.append(f"this account may not list pods in {' or '.join(closed)}")
        self._report.add([not_checked("kubernetes", _POD, ", and ".join(why))])
        return ()

    async def _status(self, inspection: Inspection, namespace: str, name: str) -> None:
        subject, what = f"configmap/{namespace}/{name}", "the autoscaler's status"
        with self.attempt(subject, what):
            if status := await inspection.status(namespace, name):
                self._report.add(of_status(status, subject, self._pools, time.time()))
            else:
                self._report.add([not_checked(subject, what, "its format is unknown")])

    async def _rights(self, inspection: Inspection, pod: Autoscaler) -> None:
        what = "the autoscaler's rights"
        if pod.flags.get("kubeconfig"):
            why = "it uses --kubeconfig, not its service account"
            self._report.add([not_checked(pod.subject, what, why)])
            return
        if pod.minor is None:
            why = "its image's tag names no version"
            self._report.add([not_checked(pod.subject, "the rights that 1.32 and later add", why)])
        with self.attempt(pod.subject, what):
            denied = await inspection.denied(pod, rbac.needed(pod))
            self._report.add(rbac.of_denied(pod, denied))
