import asyncio
import re
import shutil
import subprocess
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import yaml
from pydantic import ValidationError

from autoscaler_adapter.conformance import Conformance, Rig
from autoscaler_adapter.conformance.trial import Trial
from autoscaler_adapter.core.model.machine import Phase
from autoscaler_adapter.drivers import DriverError, ErrorKind, PoolContext, State
from autoscaler_adapter.drivers.backends.hetzner import Hetzner, HetznerSettings, project
from tests.drivers.fakes.clock import Clock
from tests.drivers.fakes.hetzner import IMAGE, TOKEN, Project, refusal
from tests.drivers.fakes.http import Reply, serve

SETTINGS = {"token": TOKEN, "serverType": "cpx32", "image": IMAGE, "location": "fsn1"}
SHIPPED_SECONDS_PER_PAGE = project.SECONDS_PER_PAGE


def labels(pool="pool", cluster="test"):
    return {"autoscaler-adapter/cluster": cluster, "autoscaler-adapter/pool": pool}


@pytest.fixture
def cloud(monkeypatch):
    monkeypatch.setattr(project, "SECONDS_PER_PAGE", 0.001)
    cloud = Project()
    with serve(cloud) as url:
        cloud.settings = {**SETTINGS, "endpoint": f"{url}/v1"}
        yield cloud


@pytest.fixture
def make_driver(cloud, tmp_path):
    def make(pool="pool", **settings):
        context = PoolContext(
            cluster="test", pool=pool, node={}, config_dir=tmp_path, data_dir=tmp_path
        )
        return Hetzner(HetznerSettings.model_validate(cloud.settings | settings), context)

    return make


async def failure(call):
    with pytest.raises(DriverError) as caught:
        await call
    return caught.value


async def names(driver):
    return sorted(machine.name for machine in await driver.list_machines())


class HetznerRig(Rig):
    def __init__(self, cloud):
        self.cloud, cloud.page_size = cloud, self.page_size
        self.driver = {"type": "hetzner", **cloud.settings}

    def provider_ids(self):
        return [f"hcloud://{number}" for number in self.cloud.servers]

    def advance(self):
        self.cloud.advance()

    @contextmanager
    def refusing(self, switch, status, code):
        setattr(self.cloud, switch, refusal(status, code))
        yield
        setattr(self.cloud, switch, None)

    def without_capacity(self):
        return self.refusing("refuse_creates", 412, "resource_unavailable")

    def throttling(self):
        return self.refusing("refuse_creates", 429, "rate_limit_exceeded")

    def rejecting_credentials(self):
        return self.refusing("refuse_all", 401, "unauthorized")

    def lose_next_reply(self):
        self.cloud.lose_next_reply = True


class TestHetzner(Conformance):
    @pytest.fixture
    def rig(self, cloud, monkeypatch):
        monkeypatch.setattr(project, "THROTTLED_FOR", 0.05)
        return HetznerRig(cloud)


async def test_a_server_is_ordered_as_configured(cloud, make_driver):
    extras = {"userData": "#!/bin/true", "sshKeys": ["ops", "7"], "networks": [4], "firewalls": [9]}
    await make_driver(**extras).create("a")
    assert cloud.requests[0].json() == {
        "name": "a",
        "labels": labels(),
        "server_type": "cpx32",
        "image": "ubuntu-24.04",
        "location": "fsn1",
        "user_data": "#!/bin/true",
        "ssh_keys": ["ops", 7],
        "networks": [4],
        "firewalls": [{"firewall": 9}],
    }


@pytest.mark.parametrize("foreign", [{}, labels(pool="other"), labels(cluster="other")])
async def test_a_server_of_another_owner_is_left_alone(cloud, make_driver, foreign):
    driver, server = make_driver(), cloud.add("a", foreign)
    assert await names(driver) == []
    assert (await failure(driver.create("a"))).fault.kind is ErrorKind.INVALID
    await driver.delete("a", "")
    await driver.delete("a", f"hcloud://{server['id']}")
    assert server["status"] == "running"


async def test_a_delete_keeps_a_newer_server_of_the_same_name(cloud, make_driver):
    server = cloud.add("a", labels())
    await make_driver().delete("a", "hcloud://1")
    assert server["status"] == "running"


async def test_a_server_that_goes_just_before_its_delete_is_deleted(cloud, make_driver):
    cloud.add("a", labels())
    cloud.after_page = cloud.servers.clear
    await make_driver().delete("a", "")
    assert cloud.requests[-1].method == "DELETE"


async def test_a_protected_server_is_reported_with_a_hint(cloud, make_driver):
    cloud.add("a", labels())["protection"] = {"delete": True}
    assert "turn off" in str(await failure(make_driver().delete("a", "")))


@pytest.mark.parametrize("code", ["uniqueness_error", "resource_limit_exceeded"])
async def test_a_create_that_its_own_first_attempt_blocks_succeeds(cloud, make_driver, code):
    driver, cloud.lose_next_reply = make_driver(), True
    assert (await failure(driver.create("a"))).fault.kind is ErrorKind.TRANSIENT
    cloud.refuse_creates = refusal(409, code)
    await driver.create("a")
    assert await names(driver) == ["a"]


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (refusal(403, "resource_limit_exceeded"), "quota"),
        (refusal(403, "forbidden"), "auth"),
        (refusal(403, "maintenance"), "busy"),
        (refusal(401, "token_readonly"), "auth"),
        (refusal(422, "placement_error"), "capacity"),
        (refusal(422, "invalid_input"), "invalid"),
        (refusal(409, "conflict"), "busy"),
        (refusal(409, "uniqueness_error"), "transient"),
        (refusal(429, "rate_limit_exceeded"), "busy"),
        (refusal(500, "unknown_error"), "transient"),
        (refusal(503, "robot_unavailable"), "transient"),
        (refusal(504, "timeout"), "transient"),
        (Reply(502, b"<html>"), "transient"),
        (Reply(201, b'{"cut'), "transient"),
    ],
)
async def test_errors_are_sorted_by_code_and_never_resent(cloud, make_driver, reply, kind):
    cloud.refuse_creates = reply
    assert (await failure(make_driver().create("a"))).fault.kind == kind
    assert [request.method for request in cloud.requests].count("POST") == 1


async def test_an_invalid_field_is_named_with_its_reasons(make_driver):
    fault = (await failure(make_driver(image="typo").create("a"))).fault
    assert fault.kind is ErrorKind.INVALID
    assert "image: image not found, try another" in fault.message


async def test_an_exceeded_limit_is_named(cloud, make_driver):
    limits = [{"name": "project_limit"}]
    cloud.refuse_creates = refusal(403, "resource_limit_exceeded", limits=limits)
    assert "project_limit" in str(await failure(make_driver().create("a")))


@pytest.mark.parametrize(("status", "code"), [(403, "maintenance"), (500, "unknown_error")])
def test_a_create_that_is_always_put_off_fails_in_time(cloud, monkeypatch, tmp_path, status, code):
    clock, cloud.refuse_creates = Clock(monkeypatch), refusal(status, code)
    with closing(Trial(HetznerRig(cloud), tmp_path)) as trial:
        trial.settle()
        trial.increase(1)
        clock.pass_minutes(13, trial)
        assert not trial.machines(Phase.FAILED)
        clock.pass_minutes(2, trial)
        (failed,) = trial.machines(Phase.FAILED)
        assert code in failed.error.message
        assert code in trial.conditions()["CreateFailing"]


def test_the_pages_k3s_example_gives_the_kubelet_the_providerid(tmp_path):
    """The script runs with nothing on its PATH but a shell and a `curl` that only prints."""
    page = (Path(__file__).parents[2] / "docs/drivers/hetzner.md").read_text()
    config = yaml.safe_load(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    (tmp_path / "sh").symlink_to(shutil.which("sh"))
    (tmp_path / "curl").write_text(
        "#!/bin/sh\n"
        'case "$*" in\n'
        "  */hetzner/v1/metadata/instance-id) echo 42;;\n"
        "  *get.k3s.io) echo 'echo $*';;\n"
        "esac\n"
    )
    (tmp_path / "curl").chmod(0o755)
    script = config["pools"][0]["driver"]["userData"]
    printed = subprocess.check_output([tmp_path / "sh", "-c", script], env={"PATH": str(tmp_path)})
    assert printed.decode().split() == ["agent", "--kubelet-arg=provider-id=hcloud://42"]


async def test_a_server_that_is_off_or_in_a_new_state_exists(cloud, make_driver):
    cloud.add("a", labels(), "off")
    cloud.add("b", labels(), "hibernating")
    listed = [(m.state, m.backend_state) for m in await make_driver().list_machines()]
    assert listed == [(State.STOPPED, "off"), (State.UNKNOWN, "hibernating")]


@pytest.mark.parametrize("replaced", [False, True])
async def test_pages_that_shift_hide_no_server(cloud, make_driver, replaced):
    cloud.page_size = 3
    for number in range(20):
        cloud.add(f"old-{number}", labels())

    def delete_the_oldest():
        del cloud.servers[min(cloud.servers)]
        if replaced:
            cloud.add(f"new-{len(cloud.requests)}", labels())

    cloud.after_page = lambda: len(cloud.requests) < 6 and delete_the_oldest()
    listed = await names(make_driver())
    assert len(listed) == len(set(listed))
    assert {f"old-{number}" for number in range(5, 20)} <= set(listed)


async def test_a_listing_that_fails_on_a_later_page_fails_for_every_pool(cloud, make_driver):
    cloud.page_size = 1
    for pool in "ab":
        cloud.add(pool, labels(pool))
    cloud.after_page = lambda: setattr(cloud, "refuse_all", refusal(500, "server_error"))
    errors = await asyncio.gather(*(failure(make_driver(pool).list_machines()) for pool in "ab"))
    assert {error.fault.kind for error in errors} == {ErrorKind.TRANSIENT}
    assert len(cloud.requests) == 2


async def test_a_pool_never_gets_a_listing_that_began_before_it_asked(cloud, make_driver):
    read, answer = threading.Event(), threading.Event()
    cloud.after_page = lambda: (read.set(), answer.wait(30))
    early = asyncio.create_task(names(make_driver()))
    await asyncio.to_thread(read.wait, 30)
    cloud.add("a", labels())
    late = asyncio.create_task(names(make_driver()))
    await asyncio.sleep(0)
    answer.set()
    assert (await early, await late) == ([], ["a"])


async def test_a_cancelled_pool_does_not_take_the_listing_from_the_others(cloud, make_driver):
    cloud.add("a", labels())
    first, second = (asyncio.create_task(names(make_driver())) for _ in range(2))
    await asyncio.sleep(0)
    first.cancel()
    assert await second == ["a"]


@pytest.mark.parametrize(("servers_per_pool", "requests_per_listing"), [(2, 1), (6, 4)])
async def test_twenty_pools_listing_without_pause_use_a_fifth_of_the_rate_limit(
    cloud, make_driver, monkeypatch, servers_per_pool, requests_per_listing
):
    speedup, rounds = 100, 5
    monkeypatch.setattr(project, "SECONDS_PER_PAGE", SHIPPED_SECONDS_PER_PAGE / speedup)
    pools = {f"p{p}": [f"p{p}-{s}" for s in range(servers_per_pool)] for p in range(20)}
    for pool, servers in pools.items():
        for server in servers:
            cloud.add(server, labels(pool))

    async def keep_listing(driver):
        for _ in range(rounds):
            assert await names(driver) == pools[driver.context.pool]

    begun_at = time.monotonic()
    await asyncio.gather(*(keep_listing(make_driver(pool)) for pool in pools))
    hours = (time.monotonic() - begun_at) * speedup / 3600
    assert len(cloud.requests) <= (rounds + 1) * requests_per_listing
    assert (len(cloud.requests) - requests_per_listing) / hours <= 3600 / 5


async def test_after_throttling_every_pool_waits_without_asking(cloud, make_driver):
    first, second = make_driver("first"), make_driver("second")
    cloud.refuse_all = refusal(429, "rate_limit_exceeded")
    await failure(first.create("a"))
    for call in (second.list_machines(), second.create("b"), second.delete("b", "")):
        error = await failure(call)
        assert error.fault.kind is ErrorKind.BUSY
        assert 0 < error.retry_after <= project.THROTTLED_FOR
    assert len(cloud.requests) == 1


async def test_a_pool_with_another_token_shares_nothing(make_driver):
    good, bad = make_driver(), make_driver(token="dummy-wrong-token")
    listed, error = await asyncio.gather(names(good), failure(bad.list_machines()))
    assert (listed, error.fault.kind) == ([], ErrorKind.AUTH)


@pytest.mark.parametrize(
    "bad", [{"token": "two\nlines"}, {"userData": "é" * 16385}, {"endpoint": "127.0.0.1"}]
)
def test_settings_that_cannot_work_are_refused(bad):
    with pytest.raises(ValidationError, match=next(iter(bad))):
        HetznerSettings.model_validate(SETTINGS | bad)
