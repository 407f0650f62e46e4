"""The power driver with Redfish: sushy-tools over real libvirt guests.

The guests have no system, so they ignore a graceful shutdown. A fake stands in only for what
sushy-tools cannot do: throttle, lose a reply, and answer as some vendors' controllers do.
"""

import ssl
import threading
import uuid
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx2
import pytest

from autoscaler_adapter.conformance import Conformance, Rig
from autoscaler_adapter.drivers import DriverError, ErrorKind, PoolContext, State
from autoscaler_adapter.drivers.backends.power import PowerDriver, PowerSettings
from tests.drivers.fakes.http import Reply, serve
from tests.drivers.libvirt_host import libvirt_hosts
from tests.support.certificates import LOOPBACK, authority
from tests.support.rack import QUICK
from tests.support.sushy import PASSWORD, Emulator

UUIDS = {name: uuid.uuid5(uuid.NAMESPACE_DNS, name) for name in "abcd"}
SYSTEM = "/redfish/v1/Systems/1"


def define_guests(host, os=""):
    for name, identity in UUIDS.items():
        (host.folder / f"{name}.xml").write_text(
            f"""<domain type="qemu"><name>{name}</name><uuid>{identity}</uuid>
            <memory unit="MiB">16</memory><os><type arch="x86_64">hvm</type>{os}</os></domain>"""
        )
    host.virsh("; ".join(f"define {host.folder}/{name}.xml" for name in UUIDS))


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with libvirt_hosts(1) as [host]:
        emulator = Emulator(tmp_path_factory.mktemp("sushy"), host.uri)
        try:
            define_guests(host)
            yield host, emulator.start()
        finally:
            emulator.kill()


class SushyRig(Rig):
    page_size = 1

    def __init__(self, host, emulator):
        self.host, self.emulator = host, emulator
        self.throttles = self.loses = False
        hosts = [{"name": n, "redfish": emulator.system(identity)} for n, identity in UUIDS.items()]
        times = {"shutdownTimeout": "50ms", "skipFor": "1s"}
        self.driver = {"type": "power", "hosts": hosts, **QUICK, **times}

    def provider_ids(self):
        return [f"power://{name}" for name in self.host.running()]

    @contextmanager
    def without_capacity(self):
        define_guests(self.host, "<kernel>/absent</kernel>")
        try:
            yield
        finally:
            define_guests(self.host)

    @contextmanager
    def rejecting_credentials(self):
        self.emulator.set_password("another")
        try:
            yield
        finally:
            self.emulator.set_password(PASSWORD)

    @contextmanager
    def throttling(self):
        self.throttles = True
        yield
        self.throttles = False

    def lose_next_reply(self):
        self.loses = True

    @contextmanager
    def behind_a_relay(self):
        with httpx2.Client(base_url=self.emulator.url, trust_env=False, timeout=60) as client:

            def relay(request):
                writes = request.method == "POST"
                if writes and self.throttles:
                    return Reply(429, {})
                headers = dict(request.headers)
                reply = client.request(
                    request.method, request.target, content=request.body, headers=headers
                )
                if writes and self.loses:
                    self.loses = False
                    return None
                return Reply(reply.status_code, reply.content)

            with serve(relay) as url:
                for host in self.driver["hosts"]:
                    host["redfish"]["url"] = host["redfish"]["url"].replace(self.emulator.url, url)
                yield


class TestSushyTools(Conformance):
    @pytest.fixture
    def rig(self, lab, request):
        rig = SushyRig(*lab)
        with ExitStack() as stack:
            if "throttling" in request.node.name or "lost_reply" in request.node.name:
                stack.enter_context(rig.behind_a_relay())
            yield rig
        if running := rig.host.running():
            rig.host.virsh("; ".join(f"destroy {name}" for name in running))


class Controller:
    """One system, which answers a reset as it is told to."""

    def __init__(self, power="Off", target=f"{SYSTEM}/Reset", allowed=None, reply=None, then=None):
        self.power, self.then, self.reply = power, then, reply or Reply(204, b"")
        self.reset = {"target": target}
        if allowed:
            self.reset["ResetType@Redfish.AllowableValues"] = allowed
        self.posts = []

    def __call__(self, request):
        if request.method == "GET":
            actions = {"#ComputerSystem.Reset": self.reset}
            return Reply(200, {"PowerState": self.power, "Actions": actions})
        self.posts.append((request.path, request.json()["ResetType"]))
        self.power = self.then or self.power
        return self.reply


@pytest.fixture
def driver_for(tmp_path):
    with ExitStack() as stack:

        def make(controller=None, url=None, keys=(), **redfish):
            url = url or stack.enter_context(serve(controller))
            host = {"name": "a", "redfish": {"url": url + SYSTEM, **redfish}}
            settings = PowerSettings.model_validate({"hosts": [host], **QUICK, **dict(keys)})
            folders = {"config_dir": tmp_path, "data_dir": tmp_path}
            return PowerDriver(settings, PoolContext(cluster="c", pool="p", node={}, **folders))

        yield make


async def states(driver):
    return [member.state for member in (await driver.list_group()).members]


def refusal(status, code):
    details = [{"MessageId": code, "Message": "not now"}]
    return Reply(status, {"error": {"message": "see below", "@Message.ExtendedInfo": details}})


@pytest.mark.parametrize(
    ("power", "listed"),
    [
        ("PoweringOn", State.CREATING),
        ("PoweringOff", State.DELETING),
        ("Paused", State.STOPPED),
    ],
)
async def test_only_off_is_off(driver_for, power, listed):
    assert await states(driver_for(Controller(power))) == [listed]


@pytest.mark.parametrize(
    "controller",
    [Controller(None), Controller("Hibernating"), lambda _: Reply(200, b"<html>Log in</html>")],
)
async def test_an_answer_without_a_known_state_proves_nothing(driver_for, controller):
    with pytest.raises(DriverError, match="no known PowerState"):
        await driver_for(controller).list_group()


async def test_a_reset_goes_to_the_systems_own_target_but_never_to_another_address(driver_for):
    strangers = []
    with serve(strangers.append) as elsewhere:
        controller = Controller(target=f"{elsewhere}/oem/reset", allowed=["ForceOn", "ForceOff"])
        driver = driver_for(controller, username="u", password="dummy-1")
        await driver.list_group()
        await driver.resize(1)
    assert (controller.posts, strangers) == ([("/oem/reset", "ForceOn")], [])


async def test_the_power_button_is_never_pushed(driver_for):
    controller = Controller(allowed=["PushPowerButton"])
    driver = driver_for(controller)
    await driver.list_group()
    with pytest.raises(DriverError, match="offers no reset of type On"):
        await driver.resize(1)
    assert controller.posts == []


async def test_a_refusal_is_a_success_if_the_host_has_the_wanted_state(driver_for):
    driver = driver_for(Controller(reply=refusal(400, "Base.1.8.NoOperation"), then="On"))
    await driver.list_group()
    await driver.resize(1)
    assert await states(driver) == [State.RUNNING]


@pytest.mark.parametrize(
    "reply",
    [
        refusal(409, "Base.1.18.ActionParameterValueConflict"),
        refusal(500, "IDRAC.2.8.SYS518"),
        refusal(400, "iLO.2.15.InvalidOperationForSystemState"),
    ],
)
async def test_a_controller_that_is_not_ready_is_asked_again(driver_for, reply):
    controller = Controller(reply=reply)
    driver = driver_for(controller)
    await driver.list_group()
    with pytest.raises(DriverError, match="not now") as refused:
        await driver.resize(1)
    assert refused.value.fault.kind is ErrorKind.BUSY
    controller.reply = Reply(204, b"")
    await driver.resize(1)
    assert (len(controller.posts), await states(driver)) == (2, [State.CREATING])


async def test_a_host_that_hangs_while_it_powers_off_is_forced(driver_for):
    controller = Controller("On", then="PoweringOff")
    driver = driver_for(controller, keys={"shutdownTimeout": 0})
    members = (await driver.list_group()).members
    await driver.remove(members)
    assert await states(driver) == [State.RUNNING]  # for which the adapter repeats the removal
    await driver.remove(members)
    assert [kind for _, kind in controller.posts] == ["GracefulShutdown", "ForceOff"]


@contextmanager
def serve_tls(folder, identity):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"PowerState": "On"}')

    (folder / "server.pem").write_bytes(identity.cert + identity.key)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "server.pem")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"https://127.0.0.1:{server.server_port}"
        server.shutdown()


async def test_a_certificate_is_checked_unless_the_config_says_not_to(driver_for, tmp_path):
    ours = authority()
    files = {"ours": ours.cert, "other": authority("other").cert, "empty": b""}
    for name, content in files.items():
        (tmp_path / name).write_bytes(b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n"))
    with serve_tls(tmp_path, ours.issue("bmc", LOOPBACK)) as url:
        for keys in ({"caFile": tmp_path / "ours"}, {"insecureSkipVerify": True}):
            assert await states(driver_for(url=url, **keys)) == [State.RUNNING]
        for keys in ({}, *({"caFile": tmp_path / name} for name in ("other", "empty", "absent"))):
            with pytest.raises(DriverError, match="caFile"):
                await driver_for(url=url, **keys).list_group()
