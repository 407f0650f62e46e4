"""A newcomer's first minutes: install outside the checkout, `init`, `serve`, and scale a pool."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.process import Process, free_port
from tests.support.tools import tool

CHECKOUT = Path(__file__).parents[2]
UV = shutil.which("uv", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
SERVICE = "clusterautoscaler.cloudprovider.v1.externalgrpc.CloudProvider"

pytestmark = [
    pytest.mark.skipif(UV is None, reason="needs uv, which `make test` installs"),
]


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def wheel(folder):
    run(UV, "build", "--wheel", "--python", sys.executable, "--out-dir", folder, CHECKOUT)
    [built] = folder.glob("*.whl")
    return built


def git_url(folder):
    """A repository of what the work tree would commit, so that uncommitted changes are tested."""
    if not (CHECKOUT / ".git").exists():
        pytest.skip("this copy is not a git checkout")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    git += ["-c", "commit.gpgSign=false", f"--git-dir={folder}/.git", f"--work-tree={CHECKOUT}"]
    run("git", "init", folder)
    run(*git, "add", "--all", cwd=CHECKOUT)
    run(*git, "commit", "--no-verify", "--message=test", cwd=CHECKOUT)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_copy_serves_its_starter_config_and_grpcurl_scales_a_pool(tmp_path, source):
    venv, work = tmp_path / "venv", tmp_path / "work"
    env = {
        "PATH": f"{Path(tool('mongod')).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": "",
        "XDG_STATE_HOME": str(tmp_path / "state"),
    }
    run(UV, "venv", "--python", sys.executable, venv, cwd=tmp_path)
    install = [UV, "pip", "install", "--python", venv, "-c", CHECKOUT / "constraints.txt"]
    run(*install, source(tmp_path / "source"), cwd=tmp_path)
    program = venv / "bin" / "autoscaler-adapter"
    work.mkdir()
    run(program, "init", cwd=work, env=os.environ | env)

    # Only the ports change, since the usual ones may be taken on this machine.
    address = f"127.0.0.1:{free_port()}"
    config = work / "adapter.yaml"
    starter = config.read_text().replace("127.0.0.1:8086", address)
    config.write_text(f"{starter}http:\n  address: 127.0.0.1:0\n")

    def call(method, **request):
        command = [tool("grpcurl"), "-plaintext", "-d", json.dumps(request), address]
        return subprocess.run(
            [*command, f"{SERVICE}/{method}"], capture_output=True, text=True, check=False
        )

    def three_are_running():
        return call("NodeGroupNodes", id="general").stdout.count("instanceRunning") == 3

    serve = Process([program, "serve"], work / "serve.log", env).spawn()
    try:
        serve.until(lambda: '"general"' in call("NodeGroups").stdout, 90, "the pool to be offered")
        increase = call("NodeGroupIncreaseSize", id="general", delta=3)
        assert increase.returncode == 0, increase.stderr
        serve.until(three_are_running)
        status = run(program, "status", "general", "-o", "json", cwd=work, env=os.environ | env)
        assert json.loads(status)["pools"][0]["desiredCount"] == 3
    finally:
        exit_status = serve.stop()
    assert exit_status == 0
