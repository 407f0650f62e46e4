"""A pod of the sidecar layout, under a fake kubelet that probes and restarts its containers."""

import contextlib
import threading

import psutil

from tests.cluster.pods import Pod
from tests.support import chart
from tests.support.adapter import COMMAND, Adapter
from tests.support.process import Process, free_port
from tests.support.prometheus import get
from tests.support.proxy import Proxy


class Container(Process):
    """`restarts` has the reason for each restart. There is no backoff between them."""

    def __init__(self, command, log_path, spec, address):
        super().__init__(command, log_path)
        self._spec, self._address = spec, address
        self._removed = threading.Event()
        self._kubelet = threading.Thread(target=self._keep_running)
        self.restarts = []
        self.probes_passed = 0

    def start(self):
        self.spawn()
        self._kubelet.start()

    def remove(self, *, gracefully):
        self._removed.set()
        self._kubelet.join()
        if gracefully:
            # The sandbox passes no signal on. The program is the child of its first process.
            [sandbox] = psutil.Process(self.popen.pid).children()
            sandbox.children()[0].terminate()
            self.popen.wait(60)
        self.kill()

    def _keep_running(self):
        while reason := self._watch():
            self.restarts.append(reason)
            self.kill()
            self.spawn()

    def _watch(self):
        """Why it must be restarted, or None once it has been removed."""
        probe, failures = self._spec.get("startupProbe") or self._spec["livenessProbe"], 0
        while not self._removed.wait(probe.get("periodSeconds", 10)):
            if not self.running:
                return f"exit status {self.popen.returncode}"
            failures += 1
            with contextlib.suppress(OSError):
                if get(self._address, probe["httpGet"]["path"])[0] == 200:
                    probe, failures = self._spec["livenessProbe"], 0
                    self.probes_passed += 1
            if failures == probe["failureThreshold"]:
                return f"{probe['httpGet']['path']} failed"
        return None


class SidecarPod:
    """It has a way of its own to MongoDB. `client` calls its adapter over the socket."""

    def __init__(self, name, kube, folder, pools, mongod, autoscaler_binary):
        self.name, self._mongod = name, mongod
        self._network = Proxy(mongod)
        http, health = (f"127.0.0.1:{free_port()}" for _ in range(2))
        addresses = {
            "[::]:8087": http,
            "--address=:8085": f"--address={health}",
            mongod: self._network.address,
        }
        pod = Pod(kube, chart.RELEASE, folder, addresses, hostname=name)
        # The simulated backend is a file, which all pods must share.
        (folder / "backend").mkdir(exist_ok=True)
        pod.folder.mkdir()
        (pod.folder / "data").symlink_to(folder / "backend")
        self.adapter, self.autoscaler = (
            Container(pod.command(program, n), folder / f"{name}-{n}.log", pod.containers[n], port)
            for n, (program, port) in enumerate([(COMMAND, http), (autoscaler_binary, health)])
        )
        self.client = Adapter(folder, pools, name=f"{name}-client")
        self.client.address = f"unix:{pod.folder}/grpc-socket/grpc.sock"
        self.client.connect()

    def __enter__(self):
        self._network.__enter__()
        self.adapter.start()
        self.autoscaler.start()
        return self

    def __exit__(self, *_):
        self.remove(gracefully=False)
        self.client.close()
        self._network.__exit__()

    def remove(self, *, gracefully):
        for container in (self.autoscaler, self.adapter):
            container.remove(gracefully=gracefully)

    def cut_off(self):
        self._network.silent.add(self._mongod)

    def reconnect(self):
        self._network.silent.clear()
