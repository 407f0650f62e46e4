"""User data through the real OpenTofu: each machine gets its own, once, and keeps it."""

import asyncio
import json
import os
import subprocess

import pytest

from autoscaler_adapter.drivers import CreateRequest, DriverError, ErrorKind, sanitize
from autoscaler_adapter.drivers.backends.opentofu.plans import user_data_refusals
from tests.drivers.tofu_rig import TofuRig, change
from tests.support.joins import dummy_join
from tests.support.tools import tool

ROOT = """
variable "nodes" { type = set(string) }
variable "user_data_by_node" {
  type      = map(string)
  default   = {}
  sensitive = true
}
module "node" {
  source    = "./node"
  for_each  = var.nodes
  name      = each.key
  user_data = lookup(var.user_data_by_node, each.key, "")
}
"""
# While the file `late` exists, an apply makes the server and then fails.
NODE = """
terraform {
  required_providers { local = { source = "registry.terraform.io/hashicorp/local" } }
}
variable "name" {}
variable "user_data" {}
resource "local_file" "server" {
  filename = "../cloud/${var.name}"
  content  = var.user_data
  lifecycle { ignore_changes = [content] }
}
resource "terraform_data" "provider_id" {
  input = "test://${var.name}"
  lifecycle {
    precondition {
      condition     = !fileexists(local_file.server.id != "" ? "../late" : "../never")
      error_message = "timed out with ${nonsensitive(var.user_data)}"
    }
  }
}
"""
IGNORE = "  lifecycle { ignore_changes = [content] }\n"
FIRST, SECOND = "1111111111aaaaaa", "2222222222bbbbbb"


@pytest.fixture
async def rig(tmp_path):
    rig = TofuRig(tmp_path)
    (rig.module / "main.tf").write_text(ROOT)
    (rig.module / "node" / "main.tf").write_text(NODE)
    yield rig
    await rig.close()


def request(name, secret=FIRST):
    return CreateRequest(name=name, join=dummy_join(name, secret))


def booted_with(rig):
    return {name: (rig.folder / "cloud" / name).read_text() for name in rig.machines()}


async def refusal(driver, request):
    with pytest.raises(DriverError) as caught:
        await driver.create_from(request)
    return sanitize.error(caught.value).fault


async def half_made(rig, driver):
    with rig.flag("late"):
        fault = await refusal(driver, request("a"))
    assert booted_with(rig) == {"a": request("a").user_data()}
    return fault


async def test_a_repeated_create_keeps_the_first_token_and_so_does_an_apply_by_hand(rig):
    driver = rig.build()
    fault = await half_made(rig, driver)
    assert "abcdef.***" in fault.message
    assert FIRST not in fault.message

    await asyncio.gather(*(driver.create_from(request(name, SECOND)) for name in "ab"))
    expected = {"a": request("a").user_data(), "b": request("b", SECOND).user_data()}
    assert booted_with(rig) == expected

    [data] = rig.folder.glob("data/opentofu/*/0/data")
    env = os.environ | {"TF_WORKSPACE": "test.pool", "TF_DATA_DIR": str(data)}
    plan = [tool("tofu"), "plan", "-detailed-exitcode", f"-var=nodes={json.dumps(['a', 'b'])}"]
    subprocess.run(plan, cwd=rig.module, env=env, check=True)
    # As the page says, the state holds the tokens. Nothing else on disk does.
    files = [path for path in rig.folder.rglob("*") if path.is_file() and not path.is_symlink()]
    holders = {path.name for path in files if SECOND.encode() in path.read_bytes()}
    assert holders - {"terraform.tfstate.backup"} == {"b", "terraform.tfstate"}


async def test_a_module_that_would_replace_a_machine_over_its_user_data_never_does(rig):
    (rig.module / "node" / "main.tf").write_text(NODE.replace(IGNORE, ""))
    indexed = ROOT.replace(
        'lookup(var.user_data_by_node, each.key, "")', "var.user_data_by_node[each.key]"
    )
    (rig.module / "main.tf").write_text(indexed)
    driver = rig.build()
    await half_made(rig, driver)
    fault, _ = await asyncio.gather(
        refusal(driver, request("a", SECOND)), driver.create_from(request("b"))
    )
    assert "under lifecycle.ignore_changes" in fault.message
    assert booted_with(rig) == {name: request(name).user_data() for name in "ab"}
    assert not await change(driver, delete="a")
    assert booted_with(rig) == {"b": request("b").user_data()}


async def test_a_module_that_takes_no_user_data_makes_no_machine_that_could_not_join(tmp_path):
    rig = TofuRig(tmp_path)
    fault = await refusal(rig.build(), request("a"))
    await rig.close()
    assert (fault.kind, rig.machines()) == (ErrorKind.INVALID, set())
    assert "no variable user_data_by_node" in fault.message


@pytest.mark.parametrize(("actions", "refused"), [("no-op", []), ("update", ["a"])])
def test_an_update_in_place_is_refused_too_since_it_may_restart_the_machine(actions, refused):
    plan = {
        "configuration": {"root_module": {"variables": {"user_data_by_node": {}}}},
        "resource_changes": [
            {"address": f'module.node["{name}"].x.y', "change": {"actions": [actions]}}
            for name in "ab"
        ],
    }
    assert list(user_data_refusals(plan, {"a": "#cloud-config", "b": ""})) == refused
