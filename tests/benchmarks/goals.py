"""Each benchmark yields rows: what was measured, against what, and the goal."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from statistics import median

from autoscaler_adapter._pb import externalgrpc_pb2 as pb
from tests.benchmarks.scene import DEADLINE, Client, in_turn, provider_id, scene, timed
from tests.support.process import listening

ONE_POOL = {"pool": 5000}
MANY_POOLS = {f"pool-{n}": 50 for n in range(100)}
SHAPES = {"1 pool": ONE_POOL, "100 pools": MANY_POOLS}

LABELS = {f"example.com/label-{n}": f"some-value-{n}" for n in range(15)}
DEFAULTS = {
    "scaleDownUtilizationThreshold": 0.5,
    "scaleDownUnneededDuration": {"seconds": 600},
    "scaleDownUnreadyDuration": {"seconds": 1200},
    "MaxNodeProvisionDuration": {"seconds": 900},
}
IDLE_FOR = 30


@dataclass
class Row:
    what: str
    measured: float
    against: float
    goal: float | None  # the highest ratio
    unit: str = "s"

    @property
    def met(self):
        return self.goal is None or self.measured <= self.goal * self.against


def loop_requests(world):
    """For each node, what the autoscaler asks in one loop."""
    requests = []
    for pool, names in world.names.items():
        options = pb.NodeGroupAutoscalingOptionsRequest(id=pool, defaults=DEFAULTS)
        for name in names:
            node = {"providerID": provider_id(pool, name), "name": name, "labels": LABELS}
            for_node = pb.NodeGroupForNodeRequest(node=node)
            requests.append((for_node.SerializeToString(), options.SerializeToString()))
    return requests


def ask(client, requests):
    for for_node, options in requests:
        client.NodeGroupForNode(for_node, timeout=DEADLINE)
        for _ in range(4):
            client.NodeGroupGetOptions(options, timeout=DEADLINE)


def ask_in_turns(*sides):
    """The seconds that each client takes for its requests, with a turn every 10 Nodes."""
    totals = [0.0] * len(sides)
    for client, requests in sides:
        ask(client, requests[:10])  # dials, which is not a read
    for start in range(0, len(sides[0][1]), 10):
        for n, (client, requests) in enumerate(sides):
            totals[n] += timed(ask, client, requests[start : start + 10])
    return totals


def loop_reads(world, *clients, every=1):
    """The seconds that one loop takes each client. With `every`, scaled up from a sample."""
    requests = loop_requests(world)[::every]
    return [every * total for total in ask_in_turns(*((client, requests) for client in clients))]


def reads(mongo):
    for shape, sizes in SHAPES.items():
        with scene(mongo, sizes) as world:
            clients = world.start().client, world.baseline()
            totals = loop_reads(world, *clients, every=3)
            yield Row(f"One loop's reads, {shape} / a server that does nothing", *totals, 1.15)

            request = pb.NodeGroupNodesRequest(id=next(iter(sizes))).SerializeToString()
            clients[1].Keep(clients[0].NodeGroupNodes(request))
            times = in_turn(500, *(partial(timed, c.NodeGroupNodes, request) for c in clients))
            yield Row(f"NodeGroupNodes, {shape} / ready bytes", *times, 1.5)
            times = in_turn(500, *(partial(timed, c.Refresh, b"") for c in clients))
            yield Row(f"Refresh, {shape} / one query", *times, 1.5)


def increase_request(pool, delta=1):
    return pb.NodeGroupIncreaseSizeRequest(id=pool, delta=delta).SerializeToString()


def increases(mongo):
    with scene(mongo, {"large": 5000, "small": 50}, interval="1h") as world:
        baseline = world.start().baseline()
        delays, served = {}, []

        def increase(client, pool):
            seconds = timed(client.NodeGroupIncreaseSize, increase_request(pool))
            acknowledged_at = time.time()
            world.settle()
            with world.backend(pool) as db:
                [created_at] = db.execute("SELECT max(up_at) FROM machines").fetchone()
            delays.setdefault((client, pool), []).append(created_at - acknowledged_at)
            return seconds

        def bare():
            started = time.perf_counter()
            seconds = float(baseline.Transaction(b""))
            served.append(time.perf_counter() - started)
            time.sleep(0.25)  # as long as an increase is followed by quiet
            return seconds

        on_leader = [partial(increase, world.client, pool) for pool in ("large", "small")]
        large, small, transaction = in_turn(61, *on_leader, bare)
        yield Row("IncreaseSize on 5,000 / on 50", large, small, 2)
        yield Row("IncreaseSize on 50 / a bare transaction", small, transaction, 1.5)
        yield Row("The same / a gRPC call that makes that transaction", small, median(served), None)
        delay = median(delays[world.client, "large"])
        yield Row("Increase to create / a bare transaction", delay, transaction, 10)

        follower = Client(world.replica("follower").start().address)
        _, transaction = in_turn(9, partial(increase, follower, "large"), bare)
        delay = median(delays[follower, "large"])
        yield Row("The same, when another replica leads", delay, transaction, 10)


def deletes(mongo):
    with scene(mongo, ONE_POOL) as world:
        delete = world.start().client.NodeGroupDeleteNodes
        victims = iter(world.names["pool"])

        def hundred(send):
            nodes = [{"providerID": provider_id("pool", next(victims))} for _ in range(100)]
            requests = [pb.NodeGroupDeleteNodesRequest(id="pool", nodes=[n]) for n in nodes]
            seconds = timed(send, [request.SerializeToString() for request in requests])
            world.settle()
            return seconds

        def at_once(requests):
            for call in [delete.future(request, timeout=DEADLINE) for request in requests]:
                call.result()

        def in_a_row(requests):
            for request in requests:
                delete(request, timeout=DEADLINE)

        together, serial = in_turn(3, partial(hundred, at_once), partial(hundred, in_a_row))
        yield Row("100 DeleteNodes at once / in a row", together, serial, 0.5)
        yield Row("100 DeleteNodes at once / the deadline", together, DEADLINE, 1)


def longest_read(world, work):
    """Of those that follow one another while `work` runs."""
    client, pool = world.client, next(iter(world.sizes))
    for_node, options = loop_requests(world)[0]
    by_id = pb.NodeGroupNodesRequest(id=pool).SerializeToString()
    calls = [(client.NodeGroupForNode, for_node), (client.NodeGroupGetOptions, options)] * 20
    calls += [(client.NodeGroupTargetSize, by_id), (client.NodeGroupNodes, by_id)]
    longest = max(timed(*call) for call in calls)  # dials, which is not a read
    with ThreadPoolExecutor(1) as thread:
        working, longest = thread.submit(work), 0.0
        for call in cycle(calls):
            longest = max(longest, timed(*call))
            if working.done():
                break
    working.result()
    return longest


def stalls(mongo):
    for shape, sizes in SHAPES.items():
        with scene(mongo, sizes, interval="2s") as world:
            world.adapter.start()

            def adopt(world=world):
                world.fill_backend()
                world.settle(5000)
                time.sleep(4)  # two more listings, in which nothing has changed

            def grow(world=world):
                world.client.NodeGroupIncreaseSize(increase_request(next(iter(world.sizes)), 1000))
                world.settle(6000)

            for what, work in (("5,000 are adopted", adopt), ("1,000 are made", grow)):
                longest = longest_read(world, work)
                yield Row(
                    f"Longest read while {what}, {shape} / the deadline", longest, DEADLINE, 0.02
                )


def writes_since(mongo, database, since):
    entries = mongo.client.local["oplog.rs"].find({"ts": {"$gt": since}})
    spaces = [op["ns"] for entry in entries for op in entry["o"].get("applyOps", [entry])]
    ours = [space.partition(".")[2] for space in spaces if space.startswith(f"{database.name}.")]
    return sum(collection not in ("leases", "replicas") for collection in ours)


def idle_rows(mongo, worlds, seconds, wait=time.sleep):
    """`worlds` are by name. They idle side by side, since each figure is that of one process."""
    for world in worlds.values():
        for pool in world.sizes:
            world.adapter.instances(pool)
    since = mongo.client.admin.command("ping")["operationTime"]
    before = [world.cpu_time() for world in worlds.values()]
    elapsed = timed(wait, seconds)
    used = [world.cpu_time() - start for world, start in zip(worlds.values(), before, strict=True)]
    for (name, world), cpu in zip(worlds.items(), used, strict=True):
        yield Row(f"Idle, {name}: CPU / one core", cpu, elapsed, 0.02)
        yield Row(f"Idle, {name}: memory / 150 MB", world.memory(), 150e6, 1, "B")
        writes = writes_since(mongo, world.db, since)
        yield Row(f"Idle, {name}: writes but lease and heartbeat", writes, 0, 1, "")


def idle(mongo):
    with scene(mongo, ONE_POOL) as one, scene(mongo, MANY_POOLS) as many:
        yield from idle_rows(mongo, {"1 pool": one.start(), "100 pools": many.start()}, IDLE_FOR)


def ten_times(mongo):
    with scene(mongo, dict.fromkeys(MANY_POOLS, 500)) as large, scene(mongo, MANY_POOLS) as small:
        worlds, title = (large, small), "50,000 / 5,000 machines"

        def adopt(world):
            world.fill_backend()
            port = int(world.adapter.address.rpartition(":")[2])
            world.adapter.spawn().until(lambda: listening(port))
            return timed(world.settle)

        def restart(world):
            world.adapter.stop()
            return timed(world.adapter.start)

        # The small one goes first, as the large one is never quite idle.
        yield Row(f"{title}: adopting them", *reversed([adopt(small), adopt(large)]), 12)
        samples = loop_requests(large)[::50], loop_requests(small)[::5]
        times = ask_in_turns(*zip((large.client, small.client), samples, strict=True))
        yield Row(f"{title}: the reads for 1,000 Nodes", *times, 1.2)
        yield Row(f"{title}: memory", *(world.memory() for world in worlds), 12, "B")
        yield Row(f"{title}: a restart", *map(restart, worlds), 12)
