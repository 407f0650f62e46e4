"""What the chart renders, and what a real API server makes of it."""

import json
import os
import re
import subprocess

import pytest
import yaml

from tests.support.adapter import COMMAND, merged
from tests.support.chart import (
    CHART,
    NAMESPACE,
    RELEASE,
    HelmError,
    find,
    helm,
    install,
    pod,
    render,
    write_files,
)
from tests.support.control_plane import ApiError, ControlPlane

GUIDE = (CHART.parents[1] / "docs" / "install.md").read_text()
SCRIPT = "#!/bin/sh\n\techo '{\"machines\": []}' # <é> {{ .Values }}  \n\n"
POOL = {"name": "general", "max": 5, "node": {"cpu": 4, "memory": "16Gi"}}
DRIVER = {"type": "exec", "command": ["./machines.sh"], "env": {"TOKEN": "${TOKEN}"}}
FULL = {
    "config": {
        "cluster": "prod",
        "pools": [{**POOL, "driver": DRIVER, "timeouts": {"create": "20m", "join": "10m"}}],
        "reconcile": {"interval": "5s"},
        "gpuLabel": "example.com/gpu",
    },
    "files": {"machines.sh": SCRIPT},
    "image": {"repository": "registry.example/adapter", "tag": "1", "pullPolicy": "Always"},
    "imagePullSecrets": [{"name": "pull"}],
    "nodeSelector": {"role": "system"},
    "tolerations": [{"key": "system", "operator": "Exists"}],
    "affinity": {
        "nodeAffinity": {
            "requiredDuringSchedulingIgnoredDuringExecution": {
                "nodeSelectorTerms": [{"matchExpressions": [{"key": "a", "operator": "Exists"}]}]
            }
        }
    },
    "priorityClassName": "system-cluster-critical",
    "adapter": {
        "replicas": 3,
        "env": [{"name": "ZONE", "value": "a"}],
        "envFrom": [{"secretRef": {"name": "cloud"}}],
        "volumes": [{"name": "cloud", "secret": {"secretName": "cloud"}}],
        "volumeMounts": [{"name": "cloud", "mountPath": "/run/secrets/cloud"}],
        "podAnnotations": {"a": "b"},
        "serviceAccountAnnotations": {"a": "b"},
        "resources": {"limits": {"memory": "1Gi"}},
    },
    "autoscaler": {
        "replicas": 2,
        "image": {"tag": "v1.36.1"},
        "args": {"expander": "priority", "cores-total": "0:64", "max-nodes-total": 1000000},
    },
    "mongodb": {"credentialsSecret": "mongo", "storage": {"size": "1Gi", "className": "fast"}},
    "tls": {"source": "certManager"},
    "podMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
}
# Also the quickest to render, with no keys to make.
OWN_SECRETS = {"tls": {"source": "existing"}, "mongodb": {"uriSecret": "mongo"}}
EXAMPLES = {"default": {}, "full": FULL, "own-secrets": OWN_SECRETS}
WORKLOADS = ("Deployment", "StatefulSet")


@pytest.fixture(scope="module")
def rendered():
    return {name: render(values) for name, values in EXAMPLES.items()}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("cluster"), scheduler=False) as cluster:
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        for name in (NAMESPACE, "dry"):
            namespace = {"metadata": {"name": name, "labels": labels}}
            cluster.request("POST", "/api/v1/namespaces", namespace)
        install(cluster)
        yield cluster


def autoscaler_flags(manifests):
    return pod(find(manifests, "Deployment", "-autoscaler"))["containers"][0]["args"]


def rights(manifests, kind, suffix):
    return {
        (resource, verb)
        for rule in find(manifests, kind, suffix)["rules"]
        for resource in rule["resources"]
        for verb in rule["verbs"]
    }


def create_strictly(cluster, manifest):
    """A dry run, under a name that the installed release does not hold."""
    version, kind = manifest["apiVersion"], manifest["kind"]
    base = "/api/v1" if version == "v1" else f"/apis/{version}"
    resources = cluster.request("GET", base)["resources"]
    resource = next(r for r in resources if r["kind"] == kind and "/" not in r["name"])
    if resource["namespaced"]:
        base += "/namespaces/dry"
    manifest = merged(manifest, {"metadata": {"name": "dry", "namespace": None}})
    cluster.request(
        "POST", f"{base}/{resource['name']}?dryRun=All&fieldValidation=Strict", manifest
    )


@pytest.mark.parametrize("example", ["default", "full"])
def test_the_chart_passes_lint(example):
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART, values=EXAMPLES[example])


@pytest.mark.parametrize("example", EXAMPLES)
def test_the_api_server_takes_every_manifest_strictly_and_every_pod_as_restricted(
    cluster, rendered, example
):
    custom = {"Certificate", "Issuer", "PodMonitor"} if example == "full" else set()
    for manifest in rendered[example]:
        if manifest["kind"] not in custom:
            create_strictly(cluster, manifest)
        if manifest["kind"] in WORKLOADS:
            spec = pod(manifest)
            claims = manifest["spec"].get("volumeClaimTemplates", [])
            volumes = [{"name": claim["metadata"]["name"], "emptyDir": {}} for claim in claims]
            spec = {**spec, "volumes": spec["volumes"] + volumes}
            create_strictly(cluster, {"apiVersion": "v1", "kind": "Pod", "spec": spec})


def test_that_validation_refuses_an_unknown_field_and_an_unrestricted_pod(cluster, rendered):
    deployment = find(rendered["default"], "Deployment")
    with pytest.raises(ApiError, match="unknown field"):
        create_strictly(cluster, merged(deployment, {"spec": {"replica": 1}}))
    spec = merged(pod(deployment), {"securityContext": None})
    with pytest.raises(ApiError, match="violates PodSecurity"):
        create_strictly(cluster, {"apiVersion": "v1", "kind": "Pod", "spec": spec})


def test_generated_secrets_last_and_pods_restart_only_when_they_must(cluster):
    secrets_path = f"/api/v1/namespaces/{NAMESPACE}/secrets"

    def state():
        secrets = cluster.request("GET", f"{secrets_path}?labelSelector=app.kubernetes.io/name")
        found = {s["metadata"]["name"].removeprefix(RELEASE): s["data"] for s in secrets["items"]}
        for kind in ("deployments", "statefulsets"):
            for each in cluster.request("GET", f"/apis/apps/v1/{kind}")["items"]:
                component = each["metadata"]["labels"]["app.kubernetes.io/component"]
                found[component] = each["spec"]["template"]
        return found

    def changed_by_upgrade(values):
        install(cluster, values)
        after = state()
        changed = {name for name in after if after[name] != known[name]}
        known.update(after)
        return changed

    known = state()
    assert set(known) >= {"-mongodb", "-server-tls", "-client-tls"}
    assert changed_by_upgrade({"config": {"cluster": "prod"}}) == {"adapter"}

    with_pools = {"config": FULL["config"], "files": FULL["files"]}
    assert changed_by_upgrade(with_pools) == set()

    cluster.request("DELETE", f"{secrets_path}/{RELEASE}-client-tls")
    assert changed_by_upgrade(with_pools) == {"-server-tls", "-client-tls", "autoscaler"}

    with pytest.raises(HelmError, match=r"was made with mongodb\.members: 3"):
        install(cluster, {"mongodb": {"members": 1}})

    flags = [f"--namespace={NAMESPACE}"]
    helm("uninstall", RELEASE, *flags, kubeconfig=cluster.kubeconfig)
    assert "-mongodb" not in changed_by_upgrade(with_pools)


@pytest.mark.parametrize("example", ["default", "full", "guide"])
def test_the_rendered_config_passes_check(rendered, tmp_path, example):
    if example == "guide":
        values = yaml.safe_load(re.search(r"```yaml\n(.*?)```", GUIDE, re.DOTALL)[1])
        manifests = render(merged(values, OWN_SECRETS))
    else:
        manifests = rendered[example]
    tls = write_files(find(rendered["default"], "Secret", "-server-tls"), tmp_path / "tls")
    config = write_files(find(manifests, "ConfigMap"), tmp_path) / "adapter.yaml"
    config.write_text(config.read_text().replace("/tls/", f"{tls}/"))
    secrets = dict.fromkeys(["MONGO_PASSWORD", "TOKEN", "HCLOUD_TOKEN", "USER_DATA"], "dummy")

    done = subprocess.run(
        [COMMAND, "check", "--config", config],
        env=os.environ | secrets | {"MONGO_URI": "mongodb://127.0.0.1:1"},
        capture_output=True,
        text=True,
        check=False,
    )

    assert done.returncode == 0, done.stdout + done.stderr


def test_a_file_is_mounted_as_it_was_given(rendered):
    assert find(rendered["full"], "ConfigMap")["data"]["machines.sh"] == SCRIPT


def test_with_secrets_of_your_own_each_rendering_is_the_same(rendered):
    assert render(OWN_SECRETS) == rendered["own-secrets"]
    for example in ("full", "own-secrets"):
        assert "Secret" not in {manifest["kind"] for manifest in rendered[example]}


def test_nobody_may_read_secrets(rendered):
    rules = [rule for ms in rendered.values() for m in ms for rule in m.get("rules", [])]
    assert rules
    assert not any({"secrets", "*"} & set(rule["resources"]) for rule in rules)


def test_every_pod_has_the_priority_and_the_placement(rendered):
    pods = [pod(manifest) for manifest in rendered["full"] if manifest["kind"] in WORKLOADS]
    assert len(pods) == 3
    for key in ("priorityClassName", "nodeSelector", "tolerations", "affinity", "imagePullSecrets"):
        assert [each[key] for each in pods] == [FULL[key]] * 3


def test_only_the_autoscaler_reaches_the_grpc_port(rendered):
    manifests = rendered["default"]
    labels = find(manifests, "Deployment", "-autoscaler")["spec"]["template"]["metadata"]["labels"]
    rules = find(manifests, "NetworkPolicy")["spec"]["ingress"]
    (rule,) = (rule for rule in rules if {"port": 8086} in rule["ports"])
    assert rule["from"] == [{"podSelector": {"matchLabels": labels}}]


@pytest.mark.parametrize(
    ("kube_version", "tag", "extra_reads"),
    [
        ("1.25.16", "v1.25.3", set()),
        ("v1.32.4-eks-5d4a308", "v1.32.7", {"volumeattachments"}),
        ("1.37.0", "v1.36.1", {"volumeattachments", "resourceclaims"}),
    ],
)
def test_the_autoscaler_and_its_rights_fit_the_cluster(kube_version, tag, extra_reads):
    manifests = render(OWN_SECRETS, kube_version=kube_version)

    container = pod(find(manifests, "Deployment", "-autoscaler"))["containers"][0]
    granted = rights(manifests, "ClusterRole", "-autoscaler")
    assert container["image"].endswith(f":{tag}")
    assert {name for name, _ in granted} & {"volumeattachments", "resourceclaims"} == extra_reads
    assert {right for right in granted if right[1] not in ("get", "list", "watch")} == {
        ("events", "create"),
        ("events", "patch"),
        ("nodes", "update"),
        ("pods/eviction", "create"),
    }
    # Old autoscalers do not know the flag.
    assert ("--frequent-loops-enabled=false" in container["args"]) == (tag == "v1.36.1")


def test_one_autoscaler_holds_no_lease_and_two_are_patient(rendered):
    one, two = rendered["default"], rendered["full"]
    assert find(one, "Deployment", "-autoscaler")["spec"]["strategy"] == {"type": "Recreate"}
    assert "--leader-elect=false" in autoscaler_flags(one)
    assert ("leases", "update") not in rights(one, "Role", "-autoscaler")
    assert {"--leader-elect=true", "--leader-elect-renew-deadline=150s"} < {*autoscaler_flags(two)}
    assert ("leases", "update") in rights(two, "Role", "-autoscaler")


def test_an_autoscaler_whose_loops_all_fail_is_restarted_within_four_minutes(rendered):
    container = pod(find(rendered["default"], "Deployment", "-autoscaler"))["containers"][0]
    probe = container["livenessProbe"]
    assert "--max-failing-time=3m" in container["args"]
    assert probe["httpGet"]["path"] == "/health-check"
    assert probe["failureThreshold"] * probe.get("periodSeconds", 10) <= 60


@pytest.mark.parametrize(("interval", "hurried"), [("30s", True), ("5m", False), ("300s", False)])
def test_an_autoscaler_that_seldom_loops_is_not_restarted_for_that(interval, hurried):
    flags = autoscaler_flags(render({"autoscaler": {"args": {"scan-interval": interval}}}))
    assert ("--max-failing-time=3m" in flags) == hurried


def test_your_flags_replace_the_defaults_and_bring_their_rights(rendered):
    flags = autoscaler_flags(rendered["full"])
    assert [flag for flag in flags if flag.startswith("--expander")] == ["--expander=priority"]
    assert {"--max-nodes-total=1000000", "--cores-total=0:64"} < set(flags)
    assert ("configmaps", "watch") in rights(rendered["full"], "Role", "-autoscaler")


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"adaptor": {}}, "adaptor"),
        ({"config": {"grpc": {"insecure": True}}}, "grpc"),
        ({"config": {"pools": FULL["config"]["pools"]}}, "set config.cluster"),
        (
            {"config": {"cluster": "a", "pools": [{**POOL, "driver": {"type": "simulated"}}]}},
            "set adapter.replicas to 1",
        ),
        ({"autoscaler": {"args": {"leader-elect": True}}}, "sets --leader-elect itself"),
        ({"files": {"adapter.yaml": ""}}, "choose another name"),
    ],
)
def test_a_mistake_in_the_values_is_named(values, complaint):
    with pytest.raises(HelmError, match=complaint):
        render(merged(OWN_SECRETS, values))


def test_the_guide_lists_exactly_the_values_of_the_schema():
    def leaves(schema, path):
        if "properties" not in schema:
            return {".".join(path)}
        return set().union(*(leaves(s, [*path, key]) for key, s in schema["properties"].items()))

    schema = json.loads((CHART / "values.schema.json").read_text())
    first_cells = re.findall(r"^\| (`.*?) \|", GUIDE.split("\n## Values\n")[1], re.MULTILINE)
    listed = set(re.findall(r"`(.*?)`", " ".join(first_cells)))
    assert listed == leaves(schema, []) - {"global"}  # which Helm gives to a subchart
