"""Everything that needs the network: it installs the programs, and builds the guests' disk."""

import os
from concurrent.futures import ThreadPoolExecutor

from tests.support.debian import unpacked
from tests.support.tools import tool
from tests.vm import disk, images
from tests.vm.commands import run
from tests.vm.folders import SCRATCH
from tests.vm.host import ISOLATED

PROGRAMS = ("kubeadm", "kube-apiserver", "kubectl", "etcd", "coredns", "helm", "mongod")


def main():
    assert ISOLATED in os.environ
    # The builds write many gigabytes, of which little is kept.
    run("mount", "-t", "tmpfs", "-o", "size=90%", "lab", SCRATCH)
    for program in PROGRAMS:
        tool(program)
    unpacked("python3-libvirt")  # for the Redfish emulator
    with ThreadPoolExecutor(1) as beside:
        adapter = beside.submit(images.build_adapter)
        debian, others = disk.build_debian(), images.build_others()
    disk.build_disk(debian, [adapter.result(), *others])


if __name__ == "__main__":
    main()
