"""Two pools on one group would undo each other's writes, so the config is refused."""

import json
from uuid import uuid4

import pytest

from autoscaler_adapter.config import ConfigError, load
from autoscaler_adapter.drivers.registry import settings_model

ID, OTHER_ID = str(uuid4()), str(uuid4())
AWS = {"type": "aws", "group": "nodes", "region": "eu-west-1"}
CLAUDIE = {"type": "claudie", "config": "prod", "cluster": "main", "nodepool": "workers"}
EXOSCALE = {"type": "exoscale", "zone": "ch-gva-2", "apiKey": "dummy-a", "apiSecret": "dummy-b"}


@pytest.fixture
def load_two(tmp_path, monkeypatch):
    """Loads a pool with this driver, and one with these differences. None leaves a key out."""
    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-west-1")

    def load_two(driver, differences):
        second = {key: value for key, value in (driver | differences).items() if value}
        pool = {"max": 1, "node": {"cpu": 1, "memory": "1Gi"}}
        pools = [pool | {"name": "a", "driver": driver}, pool | {"name": "b", "driver": second}]
        path = tmp_path / "adapter.yaml"
        path.write_text(json.dumps({"cluster": "test", "pools": pools}, indent=2))
        return load(path, driver_model=settings_model)

    return load_two


@pytest.mark.parametrize(
    ("driver", "differences"),
    [
        (AWS, {}),
        (AWS, {"region": None}),
        (CLAUDIE, {}),
        (CLAUDIE, {"address": "manager.claudie:50055"}),
        (EXOSCALE | {"nodepool": ID}, {"apiKey": "dummy-c"}),
        (EXOSCALE | {"instancePool": ID}, {"instancePool": ID.upper()}),
    ],
)
def test_two_pools_on_one_group_are_refused(load_two, driver, differences):
    with pytest.raises(ConfigError, match="manages the same machines"):
        load_two(driver, differences)


@pytest.mark.parametrize(
    ("driver", "differences"),
    [
        (AWS, {"group": "other"}),
        (AWS, {"region": "eu-west-2"}),
        (AWS, {"endpoint": "https://autoscaling.example"}),
        *((CLAUDIE, {key: "other"}) for key in ("config", "cluster", "nodepool")),
        (CLAUDIE, {"address": "other.example:50055"}),
        (EXOSCALE | {"nodepool": ID}, {"nodepool": OTHER_ID}),
        (EXOSCALE | {"instancePool": ID}, {"instancePool": OTHER_ID}),
    ],
)
def test_pools_on_different_groups_are_accepted(load_two, driver, differences):
    assert list(load_two(driver, differences).specs) == ["a", "b"]


@pytest.mark.parametrize(
    ("driver", "differences"),
    [
        (AWS, {"group": "other"}),
        (AWS, {"region": "us-east-1"}),
        (CLAUDIE, {"nodepool": "other"}),
        (EXOSCALE | {"nodepool": ID}, {"nodepool": OTHER_ID}),
    ],
)
def test_another_group_is_another_launch_setting(load_two, driver, differences):
    """So a pool that is pointed at it forgets what it learned from the first group's Nodes."""
    specs = load_two(driver, differences).specs
    assert specs["a"].launch_hash != specs["b"].launch_hash
