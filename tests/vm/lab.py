"""A hypervisor and a cluster with one Node, `system`, that no pool scales."""

import contextlib

from tests.vm.cluster import Cluster, is_ready
from tests.vm.commands import CommandError
from tests.vm.folders import LOGS
from tests.vm.host import Host
from tests.vm.hypervisor import Hypervisor

SYSTEM = "system"


class Lab:
    def __init__(self):
        self.host = Host()
        self.hypervisor = Hypervisor(self.host)
        self.cluster = Cluster(self.host)
        self.until = self.host.until

    def start_system_node(self):
        self.hypervisor.boot(SYSTEM, self.cluster.cloud_config(), cpus=2, gibibytes=4)
        self.ready_node(SYSTEM)
        # From here on, a guest can join only with a token that the adapter made.
        self.cluster.kubectl("delete", "secrets", "--namespace=kube-system", *self.cluster.tokens())

    def ready_node(self, guest, meanwhile=lambda: None):
        """Wait for a guest's Node to be Ready, and return it. `meanwhile` runs at each look."""

        def ready():
            meanwhile()
            console = self.hypervisor.console(guest)
            for sign in ("Failed to run module", "Kernel panic"):
                assert sign not in console, f"{guest} will not join:\n{console[-3000:]}"
            node = self.cluster.read("nodes").get(guest)
            return node and is_ready(node) and node

        return self.until(ready, f"the Node {guest}")

    def save_logs(self):
        """Add what only the guests and the cluster know to the logs. What has died is left out."""
        with contextlib.suppress(CommandError):
            for kinds in ("nodes", "pods", "events"):
                text = self.cluster.kubectl("get", kinds, "--all-namespaces", "--output=yaml")
                (LOGS / f"{kinds}.yaml").write_text(text)
        for guest in self.hypervisor.guests():
            with contextlib.suppress(CommandError):
                journal = self.hypervisor.shell(guest, "journalctl --no-pager --lines=5000")
                (LOGS / f"{guest}-journal.log").write_text(journal)
