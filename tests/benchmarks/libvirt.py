"""How long a libvirt guest takes to start through the adapter, and without it."""

import itertools
import queue
import shlex
import subprocess
import threading
import time
from contextlib import contextmanager

from autoscaler_adapter.drivers import seed_image
from autoscaler_adapter.drivers.backends.libvirt import LibvirtSettings
from autoscaler_adapter.drivers.backends.libvirt.definitions import Size, guest_xml, volume_xml
from autoscaler_adapter.drivers.backends.libvirt.hypervisor import parse_platform
from autoscaler_adapter.drivers.backends.libvirt.identity import Identity
from tests.benchmarks.goals import Row, increase_request
from tests.benchmarks.scene import in_turn, scene
from tests.drivers.libvirt_host import IMAGE, IMAGE_SIZE, libvirt_hosts

ROUNDS = 9
NODE = {"cpu": 1, "memory": "32Mi"}
SIZE = Size(1, 32 * 2**20, "x86_64")
# What the driver asks before it writes.
INVENTORY = (
    "nodeinfo; vol-list --pool default; list --all --autostart --uuid; "
    "domstats --nowait --state --balloon; list --all --uuid --name"
)
PLATFORM = ("capabilities", f"vol-dumpxml --pool default --vol {IMAGE}")


@contextmanager
def starts(host):
    """A queue of the names of the guests that libvirtd says have started, with the time."""
    events = ["event", "--loop", "--event", "lifecycle"]
    command = ["stdbuf", "--output=L", "virsh", "--connect", host.uri, *events]
    started = queue.SimpleQueue()

    def listen(lines):
        for line in lines:
            if "Started" in line:
                started.put((line.split("'")[3], time.perf_counter()))

    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as virsh:
        listener = threading.Thread(target=listen, args=[virsh.stdout])
        listener.start()
        try:
            yield started
        finally:
            virsh.kill()
            listener.join()


def commands_for(machine, platform, settings, folder):
    """The driver's own virsh commands, with their files made beforehand."""
    seed = seed_image(instance_id=machine.uuid, hostname=machine.name, user_data="")
    files = {
        "guest": guest_xml(machine, SIZE, platform, settings),
        "disk": volume_xml(machine.disk, IMAGE_SIZE, platform.image),
        "volume": volume_xml(machine.seed, len(seed)),
        "seed": seed,
    }
    for name, content in files.items():
        (folder / name).write_bytes(content)
    writes = (
        ["define", f"{folder}/guest"],
        ["vol-create", "default", f"{folder}/disk"],
        ["vol-create", "default", f"{folder}/volume"],
        ["vol-upload", "--pool", "default", machine.seed, f"{folder}/seed"],
        ["start", machine.uuid],
    )
    return [INVENTORY, "; ".join(PLATFORM), *map(shlex.join, writes)]


def libvirt(mongo):
    with (
        libvirt_hosts(1) as [host],
        starts(host) as started,
        scene(mongo, {"pool": 0}, interval="1h") as world,
    ):
        keys = {"hosts": [host.uri], "image": IMAGE}
        driver = {"type": "libvirt", **keys}
        world.adapter.configure({"pool": {"max": 99, "node": NODE, "driver": driver}})
        world.adapter.start()
        settings = LibvirtSettings.model_validate(keys)
        platform = parse_platform(host.uri, *map(host.virsh, PLATFORM), SIZE.arch)
        numbers = itertools.count()

        def until_started(work):
            begun_at = time.perf_counter()
            work()
            name, at = started.get(timeout=60)
            return name, at - begun_at

        def through_the_adapter():
            request = increase_request("pool")
            name, seconds = until_started(lambda: world.client.NodeGroupIncreaseSize(request))
            world.settle(1)
            world.adapter.delete("pool", *world.adapter.ids("pool"))
            world.settle(0)
            assert name not in host.guests()
            return seconds

        def directly(arrange=list):
            machine = Identity("test", "direct", f"direct-{next(numbers)}")
            commands = arrange(commands_for(machine, platform, settings, world.folder))
            _, seconds = until_started(lambda: [host.virsh(command) for command in commands])
            host.clear()
            return seconds

        ours, same, fewest = in_turn(
            ROUNDS, through_the_adapter, directly, lambda: directly(lambda c: ["; ".join(c)])
        )
        title = "IncreaseSize to a started libvirt guest / the same virsh commands"
        yield Row(title, ours, same, 1.3)
        yield Row("The same / those commands in one virsh process", ours, fewest, None)
