"""sushy-tools: a Redfish service whose systems are libvirt's guests."""

import subprocess
import sys

import bcrypt
import pytest

from tests.support import servers
from tests.support.debian import unpacked
from tests.support.process import Process, free_port

USERNAME, PASSWORD = "operator", "dummy-bmc-password"


def _binding():
    """libvirt-python has no wheel, so Debian's build is unpacked, and needs no compiler."""
    servers.require()
    env = {"PYTHONPATH": str(unpacked("python3-libvirt") / "usr/lib/python3/dist-packages")}
    trial = [sys.executable, "-c", "import libvirt"]
    if subprocess.run(trial, env=env, capture_output=True, check=False).returncode:
        pytest.skip("Debian's python3-libvirt needs libvirt0, and Debian's version of Python")
    return env


class Emulator(Process):
    def __init__(self, folder, libvirt_uri, address="127.0.0.1"):
        port = free_port()
        self.url = f"http://{address}:{port}"
        self._accounts, config = folder / "sushy.htpasswd", folder / "sushy.conf"
        self.set_password(PASSWORD)
        settings = {
            "LISTEN_IP": address,
            "LISTEN_PORT": port,
            "LIBVIRT_URI": libvirt_uri,
            "FEATURE_SET": "minimum",
            "AUTH_FILE": str(self._accounts),
            "STATE_DIR": str(folder / "sushy"),
        }
        config.write_text("".join(f"SUSHY_EMULATOR_{k} = {v!r}\n" for k, v in settings.items()))
        command = [sys.executable, "-m", "sushy_tools.emulator.main", "--config", config]
        super().__init__(command, folder / "sushy.log", _binding())

    def start(self):
        self.spawn().until(lambda: "Running on" in self.log(), 60)
        return self

    def set_password(self, password):
        digest = bcrypt.hashpw(password.encode(), bcrypt.gensalt(4)).decode()
        self._accounts.write_text(f"{USERNAME}:{digest}\n")

    def system(self, uuid):
        """A host's `redfish` key."""
        url = f"{self.url}/redfish/v1/Systems/{uuid}"
        return {"url": url, "username": USERNAME, "password": PASSWORD}
