"""The Helm chart, rendered by the real helm."""

import base64
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from tests.support.process import Process
from tests.support.tools import tool

CHART = Path(__file__).parents[2] / "deploy" / "chart"
FIRST_CHART = Path(__file__).parents[1] / "deploy" / "released" / "autoscaler-adapter-0.1.0.tgz"
RELEASE = "autoscaler-adapter"
NAMESPACE = "autoscaling"
IMAGE_ENV = {"GLIBC_TUNABLES": "glibc.pthread.rseq=0"}  # as in the official mongo:8.0
WORKLOADS = ("Deployment", "StatefulSet")


class HelmError(Exception):
    pass


def helm(*arguments, values=None, kubeconfig=os.devnull):
    """What helm prints. It sees no cluster but that of `kubeconfig`, and no user's settings."""
    if values is not None:
        arguments = (*arguments, "--values=-")
    with tempfile.TemporaryDirectory() as home:
        done = subprocess.run(
            [tool("helm"), *arguments],
            input=json.dumps(values),
            env={"HOME": home, "KUBECONFIG": str(kubeconfig)},
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
        )
    if done.returncode:
        raise HelmError(done.stdout + done.stderr)
    return done.stdout


def render(values=None, *, kube_version="1.34.0", release=RELEASE, namespace=NAMESPACE):
    """The manifests, made offline."""
    flags = [f"--namespace={namespace}", f"--kube-version={kube_version}"]
    text = helm("template", release, CHART, *flags, values=values or {})
    return [manifest for manifest in yaml.safe_load_all(text) if manifest]


def install(control_plane, values=None, *flags, chart=CHART, namespace=NAMESPACE):
    """Install or upgrade the release, and return its notes. No pod starts."""
    flags = ["--install", f"--namespace={namespace}", "--create-namespace", *flags]
    return helm(
        "upgrade", RELEASE, chart, *flags, values=values or {}, kubeconfig=control_plane.kubeconfig
    )


def find(manifests, kind, suffix=""):
    """The manifest of that kind whose name is the release's plus `suffix`, as in `-autoscaler`."""
    names = (RELEASE + suffix, f"{RELEASE}{suffix}.{NAMESPACE}")
    (found,) = (m for m in manifests if m["kind"] == kind and m["metadata"]["name"] in names)
    return found


def pod(workload):
    return workload["spec"]["template"]["spec"]


def write_files(manifest, folder):
    """Write a Secret or ConfigMap into `folder`, as the kubelet would mount it."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in manifest["data"].items():
        is_secret = manifest["kind"] == "Secret"
        (folder / name).write_bytes(base64.b64decode(text) if is_secret else text.encode())
        (folder / name).chmod(0o644 if is_secret else 0o755)
    return folder


def moved(text, moves):
    for old, new in moves.items():
        text = text.replace(old, str(new))
    return text


def as_process(container, moves, log, **env):
    """A container's command. `moves` maps its paths and addresses to the test's."""
    words = [moved(word, moves) for word in container["command"] + container["args"]]
    path = [Path(sys.executable).parent, Path(tool("mongod")).parent, os.environ["PATH"]]
    env = (
        IMAGE_ENV | {v["name"]: v["value"] for v in container.get("env", ()) if "value" in v} | env
    )
    return Process(words, log, {"PATH": os.pathsep.join(map(str, path)), **env})
