"""A new machine, in a sandbox with no network. Its sh and cloud-init are real, and little else."""

import email
import json
import subprocess
import sys
from pathlib import Path

import yaml

from tests.support.debian import unpacked
from tests.support.sandbox import mounts, only_env, sandbox

_RECORD = """\
#!/bin/sh
printf '%s\\0' "${0##*/}" "$@" '(end)' >>/var/calls
"""
_PROGRAMS = {
    "record": "",
    "kubeadm": "",
    "systemctl": '[ "$1" != cat ] || [ -e /var/installed ]',
    # It "downloads" an installer that records its own settings.
    "curl": """\
while [ "$1" != -o ]; do shift; done
mkdir -p "${2%/*}"
echo 'record installer $(env | grep ^INSTALL_ | sort)' >"$2"
""",
}
_CLOUD_INIT = {
    "datasource_list": ["NoCloud"],
    "datasource": {"NoCloud": {"fs_label": None}},  # the seed is a folder: search no disk
    "network": {"config": "disabled"},
    "preserve_hostname": True,
    "system_info": {"distro": "debian"},
    "cloud_init_modules": ["write-files"],
    "cloud_config_modules": ["runcmd"],
    "cloud_final_modules": ["scripts-user"],
}
# Each command in a process of its own, as at boot, and all of them with one import.
_RUN_CLOUD_INIT = """
import os, sys
from cloudinit.cmd.main import main
for command in sys.argv[1:]:
    if not os.fork():
        sys.argv = ["cloud-init", *command.split()]
        sys.exit(main(sys.argv))
    if os.wait()[1]:
        sys.exit(f"cloud-init {command} failed")
"""


def script_in(user_data):
    """The join script, as cloud-init would write it."""
    if user_data.startswith("#cloud-config"):
        return yaml.safe_load(user_data)["write_files"][0]["content"]
    return email.message_from_string(user_data).get_payload()[-1].get_payload(decode=True).decode()


class Guest:
    def __init__(self, root):
        self.root = root
        self.write("/etc/passwd", "root:x:0:0::/root:/bin/sh\n")
        self.write("/etc/group", "root:x:0:\n")
        self.write("/var/calls", "")
        for name, body in _PROGRAMS.items():
            self.program(name, body)

    def path(self, path):
        return self.root / path.removeprefix("/")

    def write(self, path, text, mode=0o644):
        file = self.path(path)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        file.chmod(mode)

    def program(self, name, body):
        self.write(f"/fake/{name}", _RECORD + body, 0o755)

    @property
    def calls(self):
        calls = self.path("/var/calls").read_bytes().decode().split("(end)\0")
        return [call.split("\0")[:-1] for call in calls if call]

    def files_with(self, text):
        """The mode of each file that holds the text, apart from the seed."""
        return {
            "/" + str(file.relative_to(self.root)): file.stat().st_mode & 0o777
            for file in self.root.rglob("*")
            if file.is_file() and "seed" not in file.parts and text.encode() in file.read_bytes()
        }

    def run(self, *command, borrow=(), share=(), **env):
        own = [w for n in ("etc", "var", "fake") for w in ("--bind", self.path(n), f"/{n}")]
        root = ["--unshare-net", "--uid", "0", "--gid", "0", "--dir", "/run", *own]
        root += [*mounts("--ro-bind", borrow), *mounts("--bind", share)]
        env |= {"PATH": "/fake:/usr/bin:/bin", "LC_ALL": "C.UTF-8"}
        return subprocess.run(
            [*sandbox(), *root, *only_env(env), *command],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            umask=0o022,
            timeout=60,
            check=False,
        )

    def run_script(self, user_data, **options):
        self.write("/var/join", script_in(user_data), 0o700)
        return self.run("/var/join", **options)

    def boot(self, user_data, *more_commands):
        """Cloud-init's stages, with the user data on a NoCloud seed."""
        package = unpacked("cloud-init", "cloud-init-base", "python3-configobj", "python3-six")
        logging = Path(package, "etc/cloud/cloud.cfg.d/05_logging.cfg").read_text()
        settings = yaml.safe_load(logging) | _CLOUD_INIT | {"output": {}}
        self.write("/etc/cloud/cloud.cfg", json.dumps(settings))
        self.write("/var/lib/cloud/seed/nocloud/meta-data", "instance-id: one\ndsmode: local\n")
        self.write("/var/lib/cloud/seed/nocloud/user-data", user_data)
        self.write("/var/log/cloud-init.log", "")
        stages = ["init --local", "modules --mode config", "modules --mode final"]
        return self.run(
            *(sys.executable, "-c", _RUN_CLOUD_INIT, *stages, *more_commands),
            borrow=[sys.prefix],
            share=[package],  # so that it is compiled once
            PYTHONPATH=f"{package}/usr/lib/python3/dist-packages",
            DEBUG_PROC_CMDLINE="",  # not this machine's, which might name another data source
        )
