"""The chart, installed on the lab's system Node."""

import contextlib
import json
import time

from tests.support import chart
from tests.support.chart import NAMESPACE, RELEASE
from tests.support.image import IMAGE
from tests.vm import images
from tests.vm.cluster import SERVER, is_ready
from tests.vm.commands import CommandError
from tests.vm.disk import DISK
from tests.vm.host import ADDRESS, BRIDGE
from tests.vm.hypervisor import STORAGE_POOL
from tests.vm.lab import SYSTEM

ADAPTERS = "--selector=app.kubernetes.io/component=adapter"
CLIENT_FILES = "/run/secrets/libvirt"
EMULATED = "guests are emulated"  # a fair warning, on a machine without KVM
HOPELESS = {"CrashLoopBackOff", "CreateContainerConfigError", "ErrImagePull", "ImagePullBackOff"}


def libvirt_pool(name, **keys):
    """A pool of the lab's guests, which join with kubeadm."""
    driver = {
        "type": "libvirt",
        "hosts": [f"qemu+tls://{ADDRESS}/system?pkipath={CLIENT_FILES}"],
        "storagePool": STORAGE_POOL,
        "image": DISK.name,
        "bridge": BRIDGE,
    }
    join = {"method": "kubeadm", "server": SERVER}
    return merged({"name": name, "driver": driver, "join": join}, keys)


def merged(base, changes):
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: merged(base.get(key), value) for key, value in changes.items()}


def default_values():
    """The smallest layout, and an autoscaler that waits for seconds in place of minutes."""

    def image(name):
        return dict(zip(("repository", "tag"), name.split(":"), strict=True))

    _, autoscaler = images.autoscaler()
    return {
        "config": {"cluster": "lab"},
        "image": image(IMAGE),
        "nodeSelector": {"kubernetes.io/hostname": SYSTEM},
        "adapter": {
            "replicas": 1,
            "volumes": [{"name": "libvirt", "secret": {"secretName": "libvirt"}}],
            "volumeMounts": [{"name": "libvirt", "mountPath": CLIENT_FILES}],
        },
        "mongodb": {"members": 1, "image": image(images.MONGODB)},
        "autoscaler": {
            "image": image(autoscaler),
            "args": {
                "scan-interval": "5s",
                "scale-down-unneeded-time": "15s",
                "scale-down-delay-after-add": "0s",
                "unremovable-node-recheck-timeout": "5s",
            },
        },
    }


def manifest(kind, name, metadata=None, **fields):
    metadata = {"name": name, **(metadata or {})}
    return {"apiVersion": "v1", "kind": kind, "metadata": metadata, **fields}


def local_volume(name):
    on_system = {"key": "kubernetes.io/hostname", "operator": "In", "values": [SYSTEM]}
    spec = {
        "accessModes": ["ReadWriteOnce"],
        "capacity": {"storage": "5Gi"},
        "local": {"path": f"/volumes/{name}"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [on_system]}]}},
    }
    return manifest("PersistentVolume", name, spec=spec)


class Release:
    def __init__(self, lab):
        self._lab, self._cluster = lab, lab.cluster

    def install(self, values):
        """Install or upgrade it, with `values` over the lab's own, and wait for its pods."""
        values = merged(default_values(), values)
        volumes = [f"mongodb-{n}" for n in range(values["mongodb"]["members"])]
        self._lab.hypervisor.shell(SYSTEM, "\n".join(f"mkdir -p /volumes/{v}" for v in volumes))
        restricted = {"pod-security.kubernetes.io/enforce": "restricted"}
        client_files = self._lab.hypervisor.client_files()
        self._cluster.apply(
            manifest("Namespace", NAMESPACE, {"labels": restricted}),
            manifest("Secret", "libvirt", {"namespace": NAMESPACE}, stringData=client_files),
            *map(local_volume, volumes),
        )
        chart.install(self._cluster, values)
        self._lab.until(self._is_rolled_out, "the chart's pods", 900)

    def hasten_config(self):
        """A kubelet updates a pod's ConfigMap about once a minute, or when the pod changes."""
        self.kubectl("annotate", "pods", ADAPTERS, "--overwrite", f"changed-at={time.time()}")

    def _is_rolled_out(self):
        for pod, container in self.containers():
            waiting = container["state"].get("waiting", {})
            assert waiting.get("reason") not in HOPELESS, f"{pod}: {waiting}"
        count = 0
        for kind in ("deployments", "statefulsets"):
            for workload in self._cluster.read(kind, NAMESPACE, "apis/apps/v1").values():
                replicas, status = workload["spec"]["replicas"], workload["status"]
                seen = status.get("observedGeneration") == workload["metadata"]["generation"]
                if not seen or status.get("updatedReplicas") != replicas:
                    return False
                count += replicas
        return list(map(is_ready, self._cluster.read("pods", NAMESPACE).values())) == [True] * count

    def containers(self):
        """The status of each container, with its pod's name."""
        pods = self._cluster.read("pods", NAMESPACE)
        return [(n, c) for n, p in pods.items() for c in p["status"].get("containerStatuses", [])]

    def kubectl(self, *arguments, **options):
        return self._cluster.kubectl(f"--namespace={NAMESPACE}", *arguments, **options)

    def log(self):
        """The events that the adapter's replicas have logged."""
        text = self.kubectl("logs", ADAPTERS, "--container=adapter", "--tail=-1")
        return [json.loads(line) for line in text.splitlines()]

    def alarms(self):
        """The adapter's warnings and errors, and the containers that have had to start again."""
        events = [e for e in self.log() if e["level"] != "info" and EMULATED not in str(e)]
        return events + [status for _, status in self.containers() if status["restartCount"]]

    def faults(self):
        """What `doctor` finds wrong."""
        findings = self.command("doctor", "--timeout=2m")["findings"]
        return [f for f in findings if f["severity"] != "note" and EMULATED not in str(f)]

    def command(self, *arguments):
        """Run one of the adapter's commands in its pod, and return the JSON that it prints."""
        command = ("autoscaler-adapter", *arguments, "--output=json")
        return json.loads(self.kubectl("exec", f"deployment/{RELEASE}", "--", *command))

    def save_logs(self, folder):
        folder.mkdir(exist_ok=True)
        for pod, container in self.containers():
            for run, flags in (("", []), ("-previous", ["--previous"])):
                with contextlib.suppress(CommandError):
                    text = self.kubectl("logs", pod, container["name"], *flags)
                    (folder / f"{pod}-{container['name']}{run}.log").write_text(text)
