from contextlib import contextmanager

import pytest

from autoscaler_adapter.conformance import Conformance, Rig
from tests.support.scripted import ScriptedBackend


class ExecRig(Rig):
    def __init__(self, folder):
        self.backend = ScriptedBackend(folder / "backend")
        self.driver = self.backend.driver
        self.losing_from = None

    def provider_ids(self):
        return [f"scripted://{name}" for name in self.backend.machines()]

    @contextmanager
    def failing(self, verb, kind):
        self.backend.fail(verb, kind)
        yield
        self.backend.script(verb)

    def without_capacity(self):
        return self.failing("create", "capacity")

    def throttling(self):
        return self.failing("create", "busy")

    def rejecting_credentials(self):
        return self.failing("list", "auth")

    def writes(self):
        return len(self.backend.calls("create") + self.backend.calls("delete"))

    def lose_next_reply(self):
        self.losing_from = self.writes()
        for verb in ("create", "delete"):
            self.backend.script(verb, act=True, status=1)

    def advance(self):
        if self.losing_from is not None and self.writes() > self.losing_from:
            self.losing_from = None
            for verb in ("create", "delete"):
                self.backend.script(verb)


class TestExec(Conformance):
    @pytest.fixture
    def rig(self, tmp_path):
        return ExecRig(tmp_path)
