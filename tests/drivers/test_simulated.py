import sqlite3
from contextlib import closing, contextmanager

import pytest

from autoscaler_adapter.conformance import Conformance, Rig


class SimulatedRig(Rig):
    def __init__(self, folder, mode):
        self.capacity = folder / "capacity"
        self.capacity.write_text("999")
        self.file = folder / "data" / "simulated" / "test" / "pool.db"
        self.driver = {
            "type": "simulated",
            "mode": mode,
            "bootTime": "20ms",
            "capacity": "${file:capacity}",
        }

    def provider_ids(self):
        with closing(sqlite3.connect(self.file)) as db:
            return [
                f"simulated://test/pool/{name}" for name, _ in db.execute("SELECT * FROM machines")
            ]

    @contextmanager
    def without_capacity(self):
        self.capacity.write_text("0")
        yield
        self.capacity.write_text("999")


class TestSimulated(Conformance):
    @pytest.fixture(params=["machines", "group"])
    def rig(self, request, tmp_path):
        return SimulatedRig(tmp_path, request.param)


def test_a_running_service_scales_a_group_across_a_restart(make_adapter):
    adapter = make_adapter({"general": {"driver": {"mode": "group", "capacity": 3}}})
    adapter.increase("general", 4)
    adapter.until(lambda: "capacity is 3" in adapter.groups()["general"].debug)
    adapter.restart()
    adapter.decrease("general", -1)
    first, removed, last = adapter.wait_running("general", 3)
    adapter.delete("general", removed)
    assert adapter.wait_running("general", 2) == [first, last]
    adapter.until(lambda: adapter.status("general")["converged"])
