"""A real autoscaler behind a Service, when the replica that it is connected to fails."""

from tests.support.process import listening
from tests.support.prometheus import get
from tests.support.proxy import Proxy, through


def test_the_autoscaler_leaves_a_replica_that_is_cut_off(kube, mongo, make_adapter, autoscale):
    with Proxy(mongo.members[0].address) as network:
        cut_off, other = make_adapter(mongo=through(network)), make_adapter()
        # Its first new dial is unlucky.
        with Proxy(cut_off.address, cut_off.address, other.address) as service:
            autoscaler = autoscale(other, cloud_config={"address": service.address})
            autoscaler.wait_loops(1)
            network.silent.add(mongo.members[0].address)
            kube.add_pods("web", 1, {"cpu": "1500m"})
            autoscaler.until(lambda: service.dialed[-1] == other.address, 90, "a new connection")
            autoscaler.until(kube.placements, 60, "the pod to have a node")
            autoscaler.wait_loops(5)
            assert service.dialed == [cut_off.address, cut_off.address, other.address]


def test_its_health_check_ends_a_connection_to_a_dead_node(kube, make_adapter, autoscale):
    """The chart sets the same flag, in minutes. The test plays the kubelet."""
    dead, other = make_adapter(), make_adapter()
    with Proxy(dead.address, other.address) as service:
        config = {"address": service.address}
        autoscaler = autoscale(other, cloud_config=config, max_failing_time="8s")

        def health():
            port = int(autoscaler.address.split(":")[1])
            return listening(port) and get(autoscaler.address, "/health-check")[0]

        autoscaler.wait_loops(1)
        assert health() == 200
        service.silent.add(dead.address)
        autoscaler.until(lambda: health() == 500)
        assert service.dialed == [dead.address]

        autoscaler.kill()
        autoscaler.spawn()
        kube.add_pods("web", 1, {"cpu": "1500m"})
        autoscaler.until(kube.placements, 60, "the pod to have a node")
