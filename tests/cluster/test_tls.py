from tests.support.certificates import authority, mount, tls_section


def test_an_autoscaler_scales_over_mutual_tls_before_and_after_a_rotation(
    kube, make_adapter, autoscale, tmp_path
):
    ca, secret, own = authority(), tmp_path / "secret", tmp_path / "client"
    client = ca.issue("cluster-autoscaler")
    mount(secret, ca.server_files())
    mount(own, {"cert": client.cert, "key": client.key, "cacert": ca.cert})
    tls = tls_section(secret, ["cluster-autoscaler", "kubelets"])
    adapter = make_adapter(start=False, grpc={"tls": tls})
    adapter.connect(ca.credentials(ca.issue("kubelets")))
    adapter.start()
    autoscaler = autoscale(
        adapter, cloud_config={key: str(own / key) for key in ("cert", "key", "cacert")}
    )

    kube.add_pods("web", 1, {"cpu": "1500m"})
    autoscaler.until(kube.placements, 60, "the pod to have a node")

    mount(secret, ca.server_files())
    adapter.until(lambda: "reloaded the certificates" in adapter.log())
    kube.delete_pods()
    autoscaler.until(lambda: list(kube.nodes()) == ["control-plane"], 60, "the node to go")

    assert autoscaler.lost_loops() == []
    assert set(adapter.db.history.distinct("actor")) == {"grpc:cluster-autoscaler", "reconciler"}
