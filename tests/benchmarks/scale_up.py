"""What each create costs in a large scale-up, and in a small one."""

from tests.benchmarks.goals import Row, increase_request
from tests.benchmarks.scene import scene

SMALL, LARGE = 500, 5000


def scale_up(mongo):
    # Small ones on both sides of the large one, so that a drift of the machine cancels out.
    sizes = {"warm-up": 50, "a": SMALL, "b": SMALL, "large": LARGE, "c": SMALL, "d": SMALL}
    with scene(mongo, dict.fromkeys(sizes, 0)) as world:
        world.start()
        used, machines = {}, 0
        for pool, size in sizes.items():
            before, machines = world.cpu_time(), machines + size
            world.client.NodeGroupIncreaseSize(increase_request(pool, size))
            world.settle(machines)
            used[pool] = world.cpu_time() - before
        small = sum(used[pool] for pool in "abcd") / (4 * SMALL)
        title = "CPU for each create, in a scale-up of 5,000 / of 500"
        yield Row(title, used["large"] / LARGE, small, 1.3)
