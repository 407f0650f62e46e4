"""`--no-servers` skips a test as soon as it asks for a server, so that no test needs a marker."""

import pytest

_allowed = True


def pytest_addoption(parser):
    parser.addoption("--no-servers", action="store_true", help="skip tests that need a server")


def pytest_configure(config):
    global _allowed  # noqa: PLW0603
    _allowed = not config.getoption("--no-servers")


def require():
    """Called by everything that installs or starts a server."""
    if not _allowed:
        pytest.skip("needs a server")
