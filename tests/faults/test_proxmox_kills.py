"""A real adapter, killed at each request that its Proxmox driver makes."""

import itertools

import pytest

from tests.drivers.fakes.proxmox import proxmox_cluster
from tests.support.waiting import until

pytestmark = pytest.mark.soak


def test_nothing_leaks_and_no_machine_is_made_twice(make_adapter, tmp_path, record_property):
    with proxmox_cluster(tmp_path) as pve:
        driver = {"type": "proxmox", **pve.driver(**pve.go_local())}
        adapter = make_adapter({"pool": {"driver": driver}})

        def finished():
            return any(vm.config.get("onboot") == "1" for vm in pve.machines())

        def killed_at(number, request, *arguments):
            """Counts from the call's first write. The requests before that change nothing."""
            requests = []

            def after(line):
                if requests or not line.startswith("GET"):
                    requests.append(line)
                if len(requests) == number:
                    adapter.kill()

            pve.after = after
            request("pool", *arguments)
            until(lambda: not adapter.running, 60, f"the kill at request {number}")
            pve.after = lambda line: None

        for number in itertools.count(1):
            pve.tasklog.clear()
            killed_at(number, adapter.increase, 1)
            was_whole = finished()
            [provider_id] = adapter.start().wait_running("pool", 1, 60)
            adapter.until(finished, 60)
            [vm] = pve.machines()
            assert provider_id.removeprefix("proxmox://") in vm.config["smbios1"]
            assert len(pve.everything()) == 3
            assert [task["type"] for task in pve.tasklog].count("qmclone") == 1

            killed_at(number, adapter.delete, provider_id)
            was_gone = not pve.everything()
            adapter.start().wait_running("pool", 0, 60)
            assert pve.everything() == []
            if was_whole and was_gone:
                break
        record_property("summary", f"Proxmox: the adapter was killed {2 * number} times")
