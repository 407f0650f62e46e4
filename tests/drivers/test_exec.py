from contextlib import contextmanager

import pytest

from autoscaler_adapter.conformance import Conformance, Rig
from tests.support.scripted import ScriptedBackend


class ExecRig(Rig):
    def __init__(self, folder, reuses_ids):
        self.backend = ScriptedBackend(folder / "backend", reuses_ids=reuses_ids)
        self.driver = self.backend.driver
        self.losing_from = None

    def provider_ids(self):
        return self.backend.provider_ids().values()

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
    @pytest.fixture(params=[False, True], ids=["unique ids", "reused ids"])
    def rig(self, request, tmp_path):
        return ExecRig(tmp_path, reuses_ids=request.param)
