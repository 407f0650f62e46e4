"""`defaults` and `x-` keys: what a pool inherits, and where a shared mistake is reported."""

import pytest
import yaml

from autoscaler_adapter.config import ConfigError, load
from autoscaler_adapter.config.display import resolved
from autoscaler_adapter.drivers.abilities import require_abilities
from autoscaler_adapter.drivers.registry import settings_model
from tests.support.adapter import Adapter

SHARED = """\
cluster: prod
kubernetes: {inCluster: true}
defaults:
  max: 10
  node:
    cpu: 2
    memory: 4Gi
    ephemeralStorage: 20Gi
    labels: {team: ml, tier: low}
    taints: [a:NoSchedule]
  join: {method: k3s, server: "https://cluster.example"}
  driver:
    type: exec
    command: [./machines]
    params: {zone: a, size: small}
pools:
  - name: first
"""


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "adapter.yaml").write_text(text)
        config = load(tmp_path / "adapter.yaml", driver_model=settings_model)
        require_abilities(config)
        return config

    return read


@pytest.fixture
def second(read):
    """The pool with these keys, as `check` prints it."""
    return lambda keys: resolved(read(with_pool(keys)), settings_model)["pools"][1]


@pytest.fixture
def report(read, tmp_path):
    def report(text):
        with pytest.raises(ConfigError) as caught:
            read(text)
        return str(caught.value).replace(f"{tmp_path}/adapter.yaml:", "").splitlines()

    return report


def with_pool(keys="", old="", new=""):
    assert old in SHARED
    return SHARED.replace(old, new, 1) + f"  - {{name: second, {keys}}}\n"


def test_mappings_merge_deeply_and_lists_are_replaced_whole(second):
    pool = second(
        "node: {cpu: 8, labels: {tier: high}, taints: [b:NoExecute]}, driver: {params: {size: big}}"
    )
    assert (pool["max"], pool["node"]["cpu"], pool["node"]["memory"]) == (10, "8", "4Gi")
    assert pool["node"]["labels"] == {"team": "ml", "tier": "high"}
    assert [taint["key"] for taint in pool["node"]["taints"]] == ["b"]
    assert pool["driver"]["params"] == {"zone": "a", "size": "big"}


def test_a_pool_is_the_same_whether_it_inherits_a_key_or_has_it_typed(read):
    data = yaml.safe_load(SHARED)
    data["pools"][0] |= data.pop("defaults")
    shared, typed_out = read(SHARED), read(yaml.safe_dump(data))
    assert shared == typed_out
    assert shared.pools["first"].fingerprint == typed_out.pools["first"].fingerprint


def test_null_drops_a_default_and_a_key_without_a_value_does_not(second):
    pool = second("join: null, node: {labels: {team: ~, tier: ''}, taints: []}")
    assert "join" not in pool
    assert (pool["node"]["labels"], pool["node"]["taints"]) == ({"tier": ""}, [])
    assert second("join: , node: , max: ") == second("")


def test_a_pool_with_another_driver_inherits_none_of_its_keys(second):
    assert "params" not in second("driver: {type: simulated}")["driver"]
    assert second("driver: {type: exec}") == second("")


def test_an_x_key_is_read_only_where_an_alias_uses_it(read):
    text = "x-big: &big {cpu: 64}\nx-unused: ${UNSET}\n" + with_pool("node: *big")
    assert read(text).pools["second"].node.cpu == "64"


MISTAKES = [
    (with_pool("", "4Gi", "4GB"), "7: defaults.node.memory: '4GB' is not a quantity"),
    (with_pool("node: {cpu: 8}", "4Gi", "4GB"), "7: defaults.node.memory: '4GB' is not"),
    (with_pool("", "max", "mx"), "4: defaults.mx: unknown key; did you mean max?"),
    (with_pool("", "params", "param"), "15: defaults.driver.param: unknown key;"),
    (with_pool("", "exec", "exce"), "13: defaults.driver.type: there is no driver 'exce'"),
    (with_pool("", "zone: a", 'zone: "${UNSET}"'), "15: defaults.driver.params.zone: the env"),
    (with_pool("", "    command: [./machines]\n"), "12: defaults.driver.command: missing;"),
    (with_pool("", "max: 10", "max: 10\n  name: a"), "5: defaults.name: pools cannot share"),
    (with_pool("", "kubernetes: {inCluster: true}"), "11: defaults.join: needs kubernetes"),
    (with_pool("min: 11"), "4: defaults.max: for the pool second: less than min;"),
    (with_pool("node: {memory: 4GB}"), "18: pools[1].node.memory: '4GB'"),
    (with_pool("max: null"), "18: pools[1].max: missing;"),
    (with_pool("x-note: a"), "18: pools[1].x-note: unknown key;"),
    (
        with_pool("driver: {type: simulated, mode: group}"),
        "11: defaults.join: for the pool second: the simulated driver cannot pass user data",
    ),
    (with_pool("node: {cpu: null}"), "18: pools[1].node.cpu: missing; add this key, since the ex"),
    ("cluster: a\ndefaults: [max]\npools: []", "2: defaults: not a mapping;"),
    (
        "x-n: &n {memory: 4GB}\n" + with_pool("node: *n", "name: first", "{name: a, node: *n}"),
        "1: x-n.memory: '4GB' is not a quantity",
    ),
    ("x-m: &m 4GB\n" + with_pool("", "4Gi", "*m"), "1: x-m: '4GB' is not a quantity"),
    ("x-m: &m 4Gi\n" + with_pool("", "memory: 4Gi", "ram: *m"), "8: defaults.node.ram: unknown"),
]


@pytest.mark.parametrize(("text", "start"), MISTAKES, ids=[start for _, start in MISTAKES])
def test_a_mistake_is_reported_once_where_it_was_typed(report, text, start):
    [line] = report(text)
    assert line.startswith(start)


def test_a_driver_that_describes_its_machines_needs_no_size_and_none_is_made_up(second):
    node = second("node: null, driver: {describe: true}")["node"]
    assert not node.keys() & {"cpu", "memory", "arch", "pods"}


@pytest.mark.parametrize("command", ["check", "serve"])
def test_the_commands_refuse_what_a_driver_cannot_do(tmp_path, command):
    adapter = Adapter(tmp_path, {"p": {"node": None}}, mongo={"uri": "mongodb://127.0.0.1:1"})
    result = adapter.cli(command)
    assert result.returncode == 2
    assert "pools[0].node.memory: missing; add this key" in result.stderr
