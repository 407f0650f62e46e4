"""Bubblewrap in place of a container engine: a root of its own, on this machine's network."""

import subprocess
import sys

import pytest

from tests.support.tools import tool


def mounts(option, paths):
    """Mount each path where it is outside."""
    return [word for path in paths for word in (option, path, path)]


def only_env(env):
    return ["--clearenv", *(word for pair in env.items() for word in ("--setenv", *pair))]


def sandbox():
    """The start of a command. Its root holds only this machine's programs and Python."""
    if sys.platform != "linux":
        pytest.skip("needs Linux namespaces")
    command = [tool("bwrap"), "--unshare-user", "--unshare-pid", "--die-with-parent"]
    command += ["--proc", "/proc", "--dev", "/dev", "--dir", "/tmp"]
    command += mounts("--ro-bind-try", ["/usr", "/bin", "/lib", "/lib64", sys.base_prefix])
    trial = subprocess.run([*command, "/bin/true"], capture_output=True, text=True, check=False)
    if trial.returncode:
        pytest.skip(f"this machine allows no sandbox: {trial.stderr.strip()}")
    return command
