import os

import pytest

from tests.vm.commands import say
from tests.vm.folders import LOGS
from tests.vm.host import ISOLATED
from tests.vm.lab import Lab
from tests.vm.release import Release


@pytest.fixture(scope="session")
def lab():
    if ISOLATED not in os.environ:
        pytest.skip("needs the namespaces that `make test-vm` makes")
    lab = Lab()
    try:
        if not lab.host.started:  # it is, in a lab that was kept
            lab.start()
        yield lab
    finally:
        lab.save_logs()


@pytest.fixture
def release(lab, request):
    """The chart, as the last test left it. A first install would take minutes each time."""
    release = Release(lab)
    yield release
    release.save_logs(LOGS / request.node.name)


def pytest_runtest_logreport(report):
    """The summary may be a quarter of an hour away."""
    if report.failed:
        say(f"failed:\n{report.longreprtext}")
