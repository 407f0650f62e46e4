"""Fakes the kubelets of a scripted backend's machines, pods included."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.cluster.timeline import is_ready
from tests.support.control_plane import NODES, PODS, ApiError

NOT_READY = {"key": "node.kubernetes.io/not-ready", "effect": "NoSchedule"}
READY = {"conditions": [{"type": "Ready", "status": "True"}]}
TAKES = {"boot": 1.0, "start": 0.5, "stop": 0.5}  # seconds, so that a step taken too early shows


class Workers:
    """Unlike `Kubelets`, they ask the adapter nothing, and leave dead Nodes for it to remove.

    While `held` has "boot", no Node gets Ready. With "start" no pod does; with "stop" none ends.
    """

    def __init__(self, kube, backend):
        self._kube = kube
        self._backend = backend
        self.held = set()
        self._joined = set()
        self._began = {}
        self._done = threading.Event()
        self._thread = ThreadPoolExecutor(1)

    def __enter__(self):
        self._result = self._thread.submit(self._run)
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.shutdown()
        self._result.result()

    def _run(self):
        while not self._done.wait(0.2):
            try:
                self._sync()
            except ApiError as error:
                if error.status not in (404, 409):  # somebody else was quicker
                    raise

    def _sync(self):
        machines = self._backend.provider_ids()
        for name in machines.keys() - self._joined:
            self._kube.add_node(name, machines[name], taints=[NOT_READY], ready=False)
            self._joined.add(name)
        for name, node in self._kube.nodes().items():
            if name in machines:
                self._boot(name, node)
            elif name in self._joined and is_ready(node):
                self._kube.lose_kubelet(name)
        for pod in self._kube.request("GET", PODS)["items"]:
            if pod["spec"].get("nodeName") in machines:
                self._run_pod(pod)

    def _boot(self, name, node):
        taints = node["spec"].get("taints", ())
        if NOT_READY in taints and self._finished("boot", name):
            unchanged = {"resourceVersion": node["metadata"]["resourceVersion"]}
            if not is_ready(node):
                self._kube.request("PATCH", f"{NODES}/{name}/status", {"status": READY})
            else:  # the node lifecycle controller follows a moment later
                spec = {"taints": [taint for taint in taints if taint != NOT_READY]}
                self._kube.request(
                    "PATCH", f"{NODES}/{name}", {"metadata": unchanged, "spec": spec}
                )

    def _run_pod(self, pod):
        name = pod["metadata"]["name"]
        if "deletionTimestamp" in pod["metadata"]:
            if self._finished("stop", name):
                self._kube.request("DELETE", f"{PODS}/{name}?gracePeriodSeconds=0")
        elif not is_ready(pod) and self._finished("start", name):
            status = {"phase": "Running", **READY}
            self._kube.request("PATCH", f"{PODS}/{name}/status", {"status": status})

    def _finished(self, work, name):
        began = self._began.setdefault((work, name), time.monotonic())
        return work not in self.held and time.monotonic() - began >= TAKES[work]
