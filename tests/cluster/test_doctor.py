import json

from tests.support.scripted import ScriptedBackend


def test_doctor_reads_the_status_that_a_real_autoscaler_writes(
    kube, make_adapter, autoscale, tmp_path
):
    backend = ScriptedBackend(tmp_path / "backend")
    backend.fail("create", "capacity", "sold out")
    access = {"kubeconfig": str(kube.kubeconfig)}
    adapter = make_adapter({"general": {"driver": backend.driver}}, kubernetes=access)
    autoscaler = autoscale(adapter)
    # No kubelet runs this pod; it only shows doctor where the status is.
    container = {"name": "main", "image": "unused", "args": ["--cloud-provider=externalgrpc"]}
    pod = {
        "metadata": {"name": "ca"},
        "spec": {"nodeName": "control-plane", "containers": [container]},
    }
    kube.request("POST", "/api/v1/namespaces/kube-system/pods", pod)
    kube.add_pods("web", 1, {"cpu": "1500m"})

    def findings():
        report = json.loads(adapter.cli("doctor", "-o", "json").stdout)
        found = {finding["check"]: finding["message"] for finding in report["findings"]}
        return "AutoscalerBackoff" in found and found

    found = autoscaler.until(findings, 60, "the autoscaler to back off")
    assert "sold out" in found["AutoscalerBackoff"]
    assert found["AutoscalerStatus"].startswith("the cluster is Healthy")
