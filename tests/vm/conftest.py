import os

import pytest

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
        lab.start_system_node()
        yield lab
    finally:
        lab.save_logs()


@pytest.fixture
def release(lab, request):
    """The chart, for the test to install into a cluster that has no trace of it."""
    release = Release(lab, LOGS / request.node.name)
    release.remove()  # here, so that the last test of a run need not wait for it
    yield release
    release.save_logs()
