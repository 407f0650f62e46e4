import pytest

from tests.joining.guest import Guest


@pytest.fixture
def guest(tmp_path):
    return Guest(tmp_path / "guest")
