"""Debian's packages, unpacked into the cache. It needs no root, and installs nothing."""

import functools
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs
import pytest


@functools.cache
def unpacked(*packages):
    """The folder that holds their files. One that this release of Debian lacks is left out."""
    cache = platformdirs.user_cache_path("autoscaler-adapter", ensure_exists=True)
    home = cache / f"{packages[0]}-deb"
    if home.exists():
        return home
    if not shutil.which("apt-get"):
        pytest.skip(f"there is no apt-get to fetch {packages[0]} with")
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        run = functools.partial(subprocess.run, cwd=scratch, check=True)
        Path(scratch, "lists", "partial").mkdir(parents=True)
        apt = ["apt-get", "-qq", f"-oDir::State::Lists={scratch}/lists", f"-oDir::Cache={scratch}"]
        run([*apt, "update"])
        run([*apt, "download", f"?or({','.join(f'?exact-name({name})' for name in packages)})"])
        for package in Path(scratch).glob("*.deb"):
            run(["dpkg-deb", "--extract", package, "root"])
        with suppress(OSError):  # a parallel test was first
            Path(scratch, "root").rename(home)
    return home
