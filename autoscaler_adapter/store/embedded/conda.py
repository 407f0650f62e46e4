"""Finds a program on PATH, or installs it from conda-forge into the user's cache."""

import asyncio
import re
import shutil
import sys
from pathlib import Path

import platformdirs

from autoscaler_adapter.core.model.errors import AdapterError
from autoscaler_adapter.store.embedded.filelock import try_lock
from autoscaler_adapter.telemetry import log

CHANNEL = "conda-forge"


class InstallError(AdapterError):
    """A program is not on PATH, and could not be installed."""


async def program(name: str, package: str, version: str) -> Path:
    """The path of `name`, which the conda `package` provides. `version` is a prefix, as "8.0"."""
    if found := shutil.which(name):
        return Path(found).absolute()
    cache = platformdirs.user_cache_path("autoscaler-adapter")
    prefix = cache / f"{package}-{version}"
    try:
        await _install_once(f"{package} {version}.*", prefix, cache)
    except Exception as error:  # rattler's errors share no base class
        cause = re.sub(r"//[^/\s]*@", "//", " ".join(str(error).split()))
        raise InstallError(
            f"{name} is not on PATH, and installing {package} {version} from conda-forge "
            f"failed ({cause})",
            f"install {package} {version} so that {name} is on PATH",
        ) from error
    return prefix / "bin" / name


async def _install_once(spec: str, prefix: Path, cache: Path) -> None:
    # Written last, so an interrupted install is never taken for a finished one.
    complete = prefix / ".complete"
    if complete.exists():
        return
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / f"{prefix.name}.lock").open("a") as lock:
        if not try_lock(lock):
            log.info("waiting for another process to install", package=spec)
            while not try_lock(lock):  # a blocking lock could not be cancelled
                await asyncio.sleep(0.2)
        if not complete.exists():
            log.info("installing from conda-forge, once", package=spec, into=prefix)
            shutil.rmtree(prefix, ignore_errors=True)
            await _install(spec, prefix, cache)
            complete.touch()


async def _install(spec: str, prefix: Path, cache: Path) -> None:
    import rattler

    gateway, host = rattler.Gateway(cache_dir=cache / "index"), rattler.VirtualPackage.detect()
    records = await rattler.solve([CHANNEL], [spec], gateway=gateway, virtual_packages=host)
    await rattler.install(records, prefix, cache / "packages", show_progress=sys.stderr.isatty())
