"""What the chart renders for the sidecar layout, the priority expander and monitoring."""

import json

import pytest
import yaml

from tests.deploy.chart_values import CUSTOM, OWN_SECRETS, SIDECAR
from tests.support.adapter import merged
from tests.support.chart import CHART, RELEASE, HelmError, find, helm, pod, render
from tests.support.prometheus import MONITORING


@pytest.fixture(scope="module")
def sidecar():
    return render(SIDECAR)


def test_one_pod_has_both_and_they_share_nothing_but_a_socket(sidecar):
    [deployment] = (manifest for manifest in sidecar if manifest["kind"] == "Deployment")
    config = yaml.safe_load(find(sidecar, "ConfigMap")["data"]["adapter.yaml"])
    cloud = yaml.safe_load(find(sidecar, "ConfigMap", "-autoscaler")["data"]["cloud-config.yaml"])
    adapter, autoscaler = (
        {(mount["name"], mount["mountPath"]) for mount in container["volumeMounts"]}
        for container in pod(deployment)["containers"]
    )

    [(volume, folder)] = adapter & autoscaler
    assert config["grpc"] == cloud == {"address": f"unix:{folder}/grpc.sock"}
    assert {"name": volume, "emptyDir": {}} in pod(deployment)["volumes"]
    assert "8086" not in json.dumps([m for m in sidecar if m["kind"] != "Secret"])
    assert not [manifest for manifest in sidecar if "tls" in manifest["metadata"]["name"]]


def test_even_one_sidecar_holds_the_lease_that_its_adapter_follows(sidecar):
    flags = pod(find(sidecar, "Deployment"))["containers"][1]["args"]
    config = yaml.safe_load(find(sidecar, "ConfigMap")["data"]["adapter.yaml"])
    lease = config["kubernetes"]["autoscalerLease"]
    assert {"--leader-elect=true", f"--leader-elect-resource-name={lease}"} < set(flags)
    # The kubelet backs off from a container that runs for under ten minutes. The default is 15.
    assert not [flag for flag in flags if flag.startswith("--max-failing-time")]


def test_each_container_keeps_its_own_settings_and_the_pod_has_the_volumes_of_both():
    own = {"volumes": [{"name": "home", "emptyDir": {}}, {"name": "more", "emptyDir": {}}]}
    own |= {"initContainers": [], "securityContext": {"runAsUser": 7}}
    values = merged(CUSTOM, {"layout": "sidecar", "autoscaler": own})

    spec = pod(find(render(values), "Deployment"))

    assert spec["volumes"][-2:] == own["volumes"]
    assert spec["nodeSelector"]["part"] == "adapter"
    for container, name in zip(spec["containers"], ("adapter", "autoscaler"), strict=True):
        assert container["envFrom"] == CUSTOM[name]["envFrom"]
        assert container["volumeMounts"][-1:] == CUSTOM[name]["volumeMounts"]
    assert [each["securityContext"].get("runAsUser") for each in spec["containers"]] == [None, 7]


def test_zero_autoscalers_leaves_the_adapter_alone_in_its_pod():
    manifests = render(OWN_SECRETS | {"layout": "sidecar", "autoscaler": {"replicas": 0}})
    assert [each["name"] for each in pod(find(manifests, "Deployment"))["containers"]] == [
        "adapter"
    ]


def test_priorities_bring_their_configmap_the_flag_and_the_rights(sidecar):
    name = "cluster-autoscaler-priority-expander"
    [config_map] = (manifest for manifest in sidecar if manifest["metadata"]["name"] == name)
    rules = find(sidecar, "Role", "-autoscaler")["rules"]

    assert yaml.safe_load(config_map["data"]["priorities"]) == {100: [r"^own\.\d+$"], 0: [".*"]}
    flags = pod(find(sidecar, "Deployment"))["containers"][1]["args"]
    assert "--expander=priority,least-waste" in flags
    assert ["create", "list", "watch"] in [rule["verbs"] for rule in rules]


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"layout": "sidecar", "autoscaler": {"enabled": False}}, "set autoscaler.enabled"),
        (CUSTOM | {"layout": "sidecar"}, "differ on copy; rename one"),
        ({"autoscaler": {"priorities": {"high": ["a"]}}}, "high"),
        ({"autoscaler": {"priorities": {"1": ["*"]}}}, "error parsing regexp"),
        (
            {"autoscaler": {"priorities": {"1": ["a"]}, "args": {"expander": "price"}}},
            "add it to autoscaler.args.expander",
        ),
    ],
)
def test_a_mistake_is_named(values, complaint):
    with pytest.raises(HelmError, match=complaint):
        render(OWN_SECRETS | values)


def test_the_packaged_chart_installs_the_rules_and_the_dashboard_unchanged(tmp_path):
    helm("package", CHART, f"--destination={tmp_path}")
    [package] = tmp_path.glob("*.tgz")
    values = OWN_SECRETS | {
        "prometheusRule": {"enabled": True, "labels": {"release": "prometheus"}},
        "dashboard": {"enabled": True, "annotations": {"grafana_folder": "Cluster"}},
    }

    text = helm("template", RELEASE, package, values=values)

    manifests = [manifest for manifest in yaml.safe_load_all(text) if manifest]
    rule, dashboard = find(manifests, "PrometheusRule"), find(manifests, "ConfigMap", "-dashboard")
    assert rule["spec"] == yaml.safe_load((MONITORING / "alerts.yaml").read_text())
    assert rule["metadata"]["labels"]["release"] == "prometheus"
    [shown] = dashboard["data"].values()
    assert json.loads(shown) == json.loads((MONITORING / "dashboard.json").read_text())
    assert dashboard["metadata"]["labels"]["grafana_dashboard"] == "1"
    assert dashboard["metadata"]["annotations"] == {"grafana_folder": "Cluster"}
