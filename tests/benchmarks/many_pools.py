"""Every pool scales at once, on a MongoDB whose commits take as long as across zones."""

import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from statistics import median

import grpc

from tests.benchmarks.goals import Row, increase_request
from tests.benchmarks.scene import DEADLINE, scene

POOLS = [f"pool-{n}" for n in range(200)]
RAISED_BY = 20
COMMIT_MS = 40
BETWEEN_CALLS = 0.1


@dataclass
class Run:
    quiet: float
    slowest: float
    failed: int
    converged_in: float


def increase(client, pool):
    """How long it took, and whether it failed."""
    started = time.perf_counter()
    try:
        client.NodeGroupIncreaseSize(increase_request(pool), timeout=DEADLINE)
    except grpc.RpcError:
        return time.perf_counter() - started, True
    return time.perf_counter() - started, False


def quiet_increase(world, client, pool):
    seconds, failed = increase(client, pool)
    assert not failed
    world.settle()
    return seconds


def raise_minimums(world, client):
    """Reload with a higher `min` for every pool, and keep calling until those machines run."""
    quiet = median(quiet_increase(world, client, pool) for pool in POOLS[:5])
    sizes = {pool["pool"]: pool["desiredCount"] for pool in world.db.pools.find()}
    wanted = sum(sizes.values()) + RAISED_BY * len(sizes)
    world.adapter.configure({p: {"min": n + RAISED_BY, "max": 10_000} for p, n in sizes.items()})
    world.adapter.signal(signal.SIGHUP)
    started, calls, chance = time.perf_counter(), [], random.Random(0)

    def raised():
        return world.db.machines.count_documents({"phase": "running"}) >= wanted

    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(world.adapter.until, raised, 600)
        while not waiting.done():
            calls.append(increase(client, chance.choice(POOLS)))
            time.sleep(BETWEEN_CALLS)
    waiting.result()
    world.settle()
    seconds, failures = zip(*calls, strict=True)
    return Run(quiet, max(seconds), sum(failures), time.perf_counter() - started)


def run(mongo, commit_ms):
    delay = {"blockConnection": True, "blockTimeMS": commit_ms}
    slow = mongo.failing("alwaysOn", failCommands=["commitTransaction"], **delay)
    with scene(mongo, dict.fromkeys(POOLS, 1)) as world:
        world.start()
        with slow if commit_ms else nullcontext():
            return raise_minimums(world, world.client)


def many_pools(mongo):
    slow, fast = run(mongo, COMMIT_MS), run(mongo, 0)
    what = f"{len(POOLS)} pools raised by {RAISED_BY}, {COMMIT_MS} ms commits"
    yield Row(f"{what}: failed calls", slow.failed, 0, 1, "")
    yield Row(f"{what}: slowest increase / a quiet one", slow.slowest, slow.quiet, 5)
    yield Row(f"{what}: time to converge / no delay", slow.converged_in, fast.converged_in, 2)
