"""The Dockerfile's own steps and entry point, with bubblewrap in place of a container engine.

This machine's Python and libraries take the place of the base image. The two steps that add system
packages to it are not run: uv and tini are mounted instead.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.adapter import Adapter
from tests.support.sandbox import mounts, only_env, sandbox
from tests.support.tools import tool

CHECKOUT = Path(__file__).parents[2]
UV = shutil.which("uv", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
NOT_RUN = ("pip install ", "apt-get ")
BASE_PATH = f"/tools:{sys.base_prefix}/bin:/usr/bin:/bin"

# Its `sleep` outlives it, and so passes to the container's first process.
PROBE = """
sleep 600 >/dev/null 2>&1 &
for folder in / /app /etc /usr "$HOME"; do test -w "$folder" && echo "$folder"; done >/tmp/writable
echo "$(id -u):$(id -g)" >/tmp/user
echo '{"machines": []}'
"""

pytestmark = [
    pytest.mark.skipif(UV is None, reason="needs uv, which `make test` installs"),
    pytest.mark.timeout(300),
]


def stages():
    """Each stage's instructions, as (keyword, rest)."""
    text = (CHECKOUT / "deploy/Dockerfile").read_text().replace("\\\n", " ")
    parts = re.split(r"^FROM .*", text, flags=re.MULTILINE)[1:]
    return [re.findall(r"^([A-Z]+) (.*)", part, re.MULTILINE) for part in parts]


def environment(stage):
    pairs = [word for keyword, rest in stage if keyword == "ENV" for word in rest.split()]
    return {"PATH": BASE_PATH} | dict(p.replace("$PATH", BASE_PATH).split("=", 1) for p in pairs)


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def build(stage, folder):
    """Run the build stage, and return the folder that it knows as /app."""
    source, app = folder / "src", folder / "app"
    source.mkdir()
    app.mkdir()
    sent = (CHECKOUT / "deploy/Dockerfile.dockerignore").read_text().splitlines()
    cache = run(UV, "cache", "dir").strip()
    # The installer keeps this user's settings and cache.
    command = [*sandbox(), *mounts("--ro-bind-try", ["/etc", "/run", Path.home()])]
    command += [*mounts("--bind-try", [cache]), "--ro-bind", UV, "/tools/uv", "--bind", app, "/app"]
    workdir = dict(stage)["WORKDIR"]
    command += ["--bind", source, workdir, "--chdir", workdir]
    # Compiling every library would take longer than all the rest of the test.
    env = os.environ | environment(stage) | {"UV_COMPILE_BYTECODE": "0", "TMPDIR": "/tmp"}
    for keyword, rest in stage:
        if keyword == "COPY":
            *names, target = rest.split()
            for name in names:
                assert f"!{name}" in sent, f"the ignore file keeps {name} from the build"
                copy = shutil.copytree if (CHECKOUT / name).is_dir() else shutil.copy
                copy(CHECKOUT / name, source / target)
        elif keyword == "RUN" and not rest.startswith(NOT_RUN):
            run(*command, "sh", "-c", rest, env=env)
    return app


def test_the_image_serves_unprivileged_and_read_only_and_reaps_orphans(mongo, database, tmp_path):
    builder, final = stages()
    image, env = dict(final), environment(final)
    assert image["COPY"] == "--from=build /app /app"
    app, scratch = build(builder, tmp_path), tmp_path / "tmp"
    scratch.mkdir()
    adapter = Adapter(
        tmp_path,
        {"general": {}, "script": {"driver": {"type": "exec", "command": ["sh", "/probe.sh"]}}},
        mongo={"uri": mongo.uri, "database": database.name},
        dataDir=None,
        reconcile={"interval": "10m"},
    )
    (tmp_path / "probe.sh").write_text(PROBE)

    uid, gid = image["USER"].split(":")
    container = [*sandbox(), "--uid", uid, "--gid", gid, "--cap-drop", "ALL", "--as-pid-1"]
    container += only_env(env)
    container += ["--ro-bind", app, "/app", "--ro-bind", tool("tini"), "/tools/tini"]
    container += ["--ro-bind", adapter.config_path, env["AUTOSCALER_ADAPTER_CONFIG"]]
    container += ["--ro-bind", tmp_path / "probe.sh", "/probe.sh"]
    container += ["--bind", scratch, "/tmp", "--remount-ro", "/", "--chdir", "/"]
    adapter.command = [*container, *json.loads(image["ENTRYPOINT"]), *json.loads(image["CMD"])]

    try:
        adapter.start()
        adapter.increase("general", 2)
        adapter.wait_running("general", 2)
        assert (scratch / "user").read_text() == "65532:65532\n"
        assert (scratch / "writable").read_text() == "/tmp\n"

        [first] = psutil.Process(adapter.popen.pid).children()
        orphans = [child for child in first.children() if child.name() == "sleep"]
        assert orphans
        orphans[0].kill()
        adapter.until(lambda: not orphans[0].is_running(), 10, "the orphan to be reaped")

        first.terminate()
        assert adapter.popen.wait(30) == 0
    finally:
        adapter.close()

    installed = set(run(UV, "pip", "freeze", "--python", app).splitlines())
    pins = {line.split()[0] for line in (CHECKOUT / "constraints.txt").read_text().splitlines()}
    assert installed - pins == {"autoscaler-adapter @ file:///src"}
    extras = "import importlib.util as u; assert all(map(u.find_spec, %r))"
    run(*container, "python3", "-c", extras % ["boto3", "exoscale", "hcloud"])
