"""A real adapter, killed after each write that its libvirt driver makes."""

import os
import shutil

import pytest

from tests.drivers.libvirt_host import IMAGE, libvirt_hosts
from tests.support.waiting import until

pytestmark = pytest.mark.soak

CREATE_WRITES, DELETE_WRITES = 6, 4
# Each write takes a line off the fuse, and the last one kills the caller before it gets the result.
VIRSH = """#!/bin/sh
{virsh} "$@" || exit
case ${{4%% *}} in define|vol-create|vol-upload|start|autostart|destroy|vol-delete|undefine)
    [ -s {fuse} ] || exit 0
    sed -i 1d {fuse}
    [ -s {fuse} ] || kill -KILL $PPID
esac
"""


def test_nothing_leaks_and_no_machine_is_made_twice(make_adapter, tmp_path):
    with libvirt_hosts(2) as hosts:
        fuse, virsh = tmp_path / "fuse", tmp_path / "virsh"
        virsh.write_text(VIRSH.format(virsh=shutil.which("virsh"), fuse=fuse))
        virsh.chmod(0o755)
        driver = {"type": "libvirt", "hosts": [host.uri for host in hosts], "image": IMAGE}
        adapter = make_adapter(
            {"pool": {"node": {"cpu": 1, "memory": "32Mi"}, "driver": driver}},
            env={"PATH": f"{tmp_path}:{os.environ['PATH']}"},
        )

        def killed_after(writes, request, *arguments):
            fuse.write_text("\n" * writes)
            request("pool", *arguments)
            until(lambda: not adapter.running, 60, f"the kill after write {writes}")
            adapter.start()

        for number in range(CREATE_WRITES):
            killed_after(number + 1, adapter.increase, 1)
            [provider_id] = adapter.wait_running("pool", 1, 60)
            adapter.until(lambda: adapter.status("pool")["converged"], 60)
            uuids = [uuid for host in hosts for uuid in host.guests().values()]
            assert [f"libvirt://{uuid}" for uuid in uuids] == [provider_id]
            assert sum(len(host.files()) for host in hosts) == 2

            killed_after(number % DELETE_WRITES + 1, adapter.delete, provider_id)
            adapter.wait_running("pool", 0, 60)
            assert [(host.guests(), host.files()) for host in hosts] == [({}, [])] * 2
