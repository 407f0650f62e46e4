"""Finds a program on PATH, or installs it from conda-forge into the user's cache."""

import asyncio
import re
import shutil
from pathlib import Path

import platformdirs
import structlog
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, SpinnerColumn

from autoscaler_adapter.core.model.errors import AdapterError
from autoscaler_adapter.store.embedded.filelock import try_lock

CHANNEL = "conda-forge"

log = structlog.get_logger()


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
    from rattler.install import InstallerReporter

    console = Console(stderr=True)
    columns = (SpinnerColumn(), f"Installing {spec}", BarColumn(), DownloadColumn())
    progress = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = progress.add_task(spec, total=None)

    class Reporter(InstallerReporter):
        def __init__(self) -> None:
            self.received: dict[int, int] = {}

        def on_populate_cache_start(self, operation: int, package_name: str) -> int:
            return operation

        def on_download_start(self, cache_entry: int) -> int:
            return cache_entry

        def on_download_progress(self, download_idx: int, done: int, total: int | None) -> None:
            self.received[download_idx] = done
            progress.update(task, completed=sum(self.received.values()))

    with progress:
        records = await rattler.solve(
            [CHANNEL],
            [spec],
            gateway=rattler.Gateway(cache_dir=cache / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        progress.update(task, total=sum(record.size or 0 for record in records))
        reporter = Reporter()  # type: ignore[abstract]  # the other callbacks default to nothing
        await rattler.install(records, prefix, cache_dir=cache / "packages", reporter=reporter)
