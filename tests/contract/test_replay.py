"""Sends the bytes that real autoscalers sent, and reads each reply as that release would.

Replies are decoded by field number, without our generated code, so a mistake in proto/ cannot
cancel itself out. `make record` renews the requests.
"""

import json
import struct
from collections import defaultdict
from pathlib import Path

import pytest

from tests.support import recording

RECORDINGS = sorted(Path(__file__).with_name("recorded").glob("*.json"))
RUNNING, CREATING = 1, 2


class Message:
    """A protobuf message, known only by its field numbers."""

    def __init__(self, data):
        self.fields = defaultdict(list)
        stream = iter(data)
        for first in stream:
            number, kind = divmod(self._varint(first, stream), 8)
            if kind == 0:
                value = self._varint(next(stream), stream)
            else:
                size = self._varint(next(stream), stream) if kind == 2 else {1: 8, 5: 4}[kind]
                value = bytes(next(stream) for _ in range(size))
            self.fields[number].append(value)

    @classmethod
    def _varint(cls, byte, stream):
        return byte if byte < 128 else byte - 128 + 128 * cls._varint(next(stream), stream)

    def __getitem__(self, number):
        """The message in a field, which must be there: the autoscaler would panic on nil."""
        (message,) = self.each(number)
        return message

    def each(self, number):
        return [Message(value) for value in self.fields[number]]

    def integer(self, number):
        return (self.fields[number] or [0])[-1]

    def text(self, number):
        return (self.fields[number] or [b""])[-1].decode()

    def double(self, number):
        return struct.unpack("<d", (self.fields[number] or [bytes(8)])[-1])[0]


class Client:
    def __init__(self, path, adapter):
        self.release = tuple(map(int, path.stem.rpartition("-")[2].split(".")))
        self._requests = json.loads(path.read_text())
        self._channel = adapter.channel

    def send(self, key):
        call = self._channel.unary_unary(recording.SERVICE + key.split()[0])
        return Message(call(bytes.fromhex(self._requests[key]), timeout=10))

    def instances(self, pool):
        return [(i.text(1), i[2].integer(1)) for i in self.send(f"NodeGroupNodes {pool}").each(1)]


def check_pools(client):
    client.send("Refresh")
    groups = client.send("NodeGroups").each(1)
    bounds = {group.text(1): (group.integer(2), group.integer(3)) for group in groups}
    assert bounds == {"idle": (0, 10), "stuck": (0, 5)}
    assert client.send("NodeGroupForNode idle-1")[1].text(1) == "idle"
    assert not any(group.text(1) for group in client.send("NodeGroupForNode control-plane").each(1))
    assert client.send("NodeGroupTargetSize idle").integer(1) == 1
    assert client.instances("idle") == [("scripted://idle-1", RUNNING)]


def check_template(client):
    node = client.send("NodeGroupTemplateNodeInfo stuck")[2 if client.release >= (1, 35) else 1]
    labels = {entry.text(1): entry.text(2) for entry in node[1].each(11)}
    assert labels["team"] == "batch"
    assert labels["kubernetes.io/hostname"]
    taints = [(taint.text(1), taint.text(2), taint.text(3)) for taint in node[2].each(5)]
    assert taints == [("dedicated", "batch", "NoSchedule")]
    for capacity_or_allocatable in (1, 2):
        amounts = {e.text(1): e[2].text(1) for e in node[3].each(capacity_or_allocatable)}
        assert amounts["cpu"] in ("2", "2000m")
        assert amounts["memory"] in ("4Gi", str(4 * 2**30))
        assert amounts["pods"] == "110"
    assert client.send("GPULabel").text(1) == "nvidia.com/gpu.product"
    assert [entry.text(1) for entry in client.send("GetAvailableGPUTypes").each(1)] == ["nvidia-l4"]


def check_options(client):
    assert client.send("NodeGroupGetOptions stuck").each(1) == []
    options = client.send("NodeGroupGetOptions idle")[1]
    if client.release >= (1, 35):
        seconds = [options[number].integer(1) for number in (8, 9, 10)]
    else:
        seconds = [options[number].integer(1) / 1e9 for number in (3, 4, 5)]
    # The pool's own unneeded time, then the unready and provision times that the request held.
    assert seconds == [2, 20 * 60, 8]
    assert (options.double(1), options.double(2)) == (0.5, 0.5)


def check_prices(client):
    assert client.send("PricingNodePrice stuck").double(1) == pytest.approx(0.25)
    assert 0 < client.send("PricingPodPrice job-0").double(1) < 0.25


def check_scaling(client):
    client.send("NodeGroupIncreaseSize stuck")
    assert client.send("NodeGroupTargetSize stuck").integer(1) == 2
    assert [state for _, state in client.instances("stuck")] == [CREATING] * 2
    if client.release >= (1, 36):  # no earlier release has a reason to send this
        client.send("NodeGroupDecreaseTargetSize stuck")
        assert client.send("NodeGroupTargetSize stuck").integer(1) == 0
    client.send("NodeGroupDeleteNodes idle-1")
    assert client.send("NodeGroupTargetSize idle").integer(1) == 0
    client.send("Cleanup")


def test_both_wire_generations_are_recorded():
    assert {"cluster-autoscaler-1.30", "cluster-autoscaler-1.36"} <= {p.stem for p in RECORDINGS}


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: path.stem)
def test_a_recorded_autoscaler_can_read_every_reply(path, make_adapter, tmp_path):
    client = Client(path, make_adapter(recording.pools(tmp_path)))
    check_pools(client)
    check_template(client)
    check_options(client)
    check_prices(client)
    check_scaling(client)
