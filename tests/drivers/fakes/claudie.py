"""Claudie's manager, with one cluster that has one node pool."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc

from autoscaler_adapter._pb import claudie_pb2 as pb
from autoscaler_adapter._pb import claudie_pb2_grpc
from tests.support import servers

CONFIG, CLUSTER, NODEPOOL = "claudie-prod", "main", "workers"
CREDENTIAL = "dummy-credential-in-a-reply"
BUILD_ERROR = "error during placement (resource_unavailable)"
_PREFIX = f"{CLUSTER}-c1u5ter-"


def _add_undeclared(message, number, text):
    """Set a string field that Claudie has and our proto leaves out."""
    carrier = pb.GetConfigRequest(name=text).SerializeToString()
    message.MergeFromString(bytes([number << 3 | 2]) + carrier[1:])


class Manager(claudie_pb2_grpc.ManagerServiceServicer):
    def __init__(self):
        self.reply = pb.GetConfigResponse()
        self.cluster = self.reply.config.clusters[CLUSTER]
        self.info = self.cluster.current.k8s.clusterInfo
        self.info.name, self.info.hash = CLUSTER, "c1u5ter"
        self.pool = self.info.nodePools.add(name=f"{NODEPOOL}-a1b2c3d")
        self.sizes = self.pool.dynamicNodePool.autoscalerConfig
        self.sizes.max = 20
        self.set_kubeconfig(CREDENTIAL)
        _add_undeclared(self.pool.dynamicNodePool, 12, CREDENTIAL)  # privateKey
        self.writes = []
        self.reuses_addresses = False
        self.refused_nodes = set()  # a write for one of these loses its race with another writer
        self.builds_fail = self.lose_next_reply = False
        self.refuse_reads = self.refuse_writes = None  # a status code
        self.after_read = lambda: None
        self.lock = threading.RLock()
        self._finish = None
        self._addresses = itertools.count(1)

    def set_kubeconfig(self, text):
        _add_undeclared(self.cluster.current.k8s, 3, text)

    def provider_ids(self):
        return [f"claudie://{node.name.removeprefix(_PREFIX)}" for node in self.pool.nodes]

    def add_nodes(self, count):
        """Each gets the lowest free number, which may be that of a deleted node."""
        taken = {node.name for node in self.pool.nodes}
        names = (f"{_PREFIX}{self.pool.name}-{number:02x}" for number in range(1, 256))
        for name in itertools.islice((name for name in names if name not in taken), count):
            number = int(name[-2:], 16) if self.reuses_addresses else next(self._addresses)
            address = f"192.0.2.{number}"
            self.pool.nodes.add(name=name, public=address, status=pb.Node.Joined)

    def begin(self, description, finish=lambda: None):
        self.cluster.inFlight.description = description
        self.cluster.state.CopyFrom(pb.Workflow(status=pb.Workflow.IN_PROGRESS))
        self._finish = finish

    def grow_another_pool(self):
        self.begin("Adding nodes to another pool", self._join_all)

    def _join_all(self):
        """Any build that adds nodes ends so, which clears every mark and keeps the target size."""
        for node in self.pool.nodes:
            node.status = pb.Node.Joined

    def advance(self):
        """Additions come before deletions. A node that is not marked stays, even above the size."""
        with self.lock:
            nodes, failed = self.pool.nodes, self.cluster.counters.k8sNodePoolScaleUpFailed
            marked = [node for node in nodes if node.status == pb.Node.MarkedForDeletion]
            missing = self.sizes.targetSize - len(nodes)
            if self.cluster.state.status == pb.Workflow.ERROR:
                self.begin("Rolling back")
            elif self.cluster.HasField("inFlight"):
                self.cluster.ClearField("inFlight")
                self.cluster.ClearField("state")
                self._finish()
            elif failed.pop(self.pool.name, 0):
                self.sizes.targetSize = len(nodes)
            elif missing > 0:
                self.begin("Adding nodes", lambda: self._end_scale_up(missing))
            elif marked:
                self.begin("Deleting a node", lambda: nodes.remove(marked[0]))

    def _end_scale_up(self, count):
        if not self.builds_fail:
            self.add_nodes(count)
            self._join_all()
            return
        self.cluster.inFlight.description = "Adding nodes"
        self.cluster.state.CopyFrom(pb.Workflow(status=pb.Workflow.ERROR, description=BUILD_ERROR))
        self.cluster.counters.k8sNodePoolScaleUpFailed[self.pool.name] += 1

    def GetConfig(self, request, context):
        with self.lock:
            if self.refuse_reads:
                context.abort(self.refuse_reads, "refused")
            if request.name != CONFIG:
                context.abort(grpc.StatusCode.NOT_FOUND, f"unknown config {request.name}")
            reply = pb.GetConfigResponse.FromString(self.reply.SerializeToString())
            self.after_read()
            return reply

    def NodePoolUpdateTargetSize(self, request, context):
        with self._write(request, context):
            if self.pool.dynamicNodePool.HasField("autoscalerConfig"):
                self._set_size(request.targetSize, context)
                return pb.NodePoolUpdateTargetSizeResponse(targetSize=request.targetSize)
            return pb.NodePoolUpdateTargetSizeResponse(targetSize=len(self.pool.nodes))

    def MarkNodeForDeletion(self, request, context):
        with self._write(request, context):
            node = next((node for node in self.pool.nodes if node.name == request.node), None)
            if node is None:
                context.abort(grpc.StatusCode.NOT_FOUND, "unknown node")
            if node.name in self.refused_nodes:
                context.abort(grpc.StatusCode.ABORTED, "dirty write")
            if request.shouldDecrementDesiredCapacity:
                self._set_size(self.sizes.targetSize - 1, context)
            node.status = pb.Node.MarkedForDeletion
            return pb.MarkNodeForDeletionResponse()

    def _set_size(self, size, context):
        if not self.sizes.min <= size <= self.sizes.max:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "outside the autoscaler's range")
        self.sizes.targetSize = size

    @contextmanager
    def _write(self, request, context):
        with self.lock:
            self.writes.append(request)
            if self.refuse_writes:
                context.abort(self.refuse_writes, "refused")
            if self.cluster.HasField("inFlight"):
                context.abort(grpc.StatusCode.INTERNAL, "cluster has on going changes")
            named = request.config, request.cluster, request.nodepool
            if named != (CONFIG, CLUSTER, self.pool.name):
                context.abort(grpc.StatusCode.NOT_FOUND, "unknown nodepool")
            yield
            if self.lose_next_reply:
                self.lose_next_reply = False
                context.abort(grpc.StatusCode.UNAVAILABLE, "connection reset")


@contextmanager
def serve(manager):
    """Yields the address."""
    servers.require()
    with ThreadPoolExecutor(2) as threads:
        server = grpc.server(threads)
        claudie_pb2_grpc.add_ManagerServiceServicer_to_server(manager, server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            server.stop(None).wait()
