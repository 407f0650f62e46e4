"""Where the lab keeps things. Any of it can be removed between runs."""

import hashlib
import os
import shutil
import tempfile
from pathlib import Path

import platformdirs

from tests.vm.commands import say

HOME = Path(
    os.environ.get("VM_LAB") or platformdirs.user_cache_path("autoscaler-adapter") / "vm-lab"
).absolute()
BUILT = HOME / "built"  # kept until what it was made from changes
LOGS = HOME / "logs"  # kept until the next run
SCRATCH = HOME / "scratch"  # removed when the run ends


def cached(name, make, *inputs):
    """The file `name`, which `make` writes unless it was last made from the same inputs.

    `make` gets the file's path, and a folder to work in. An input is a string, or the path of a
    file or a folder.
    """
    path, stamp = BUILT / name, BUILT / f"{name}.inputs"
    digest = hashlib.sha256("\0".join(map(_fingerprint, inputs)).encode()).hexdigest()
    if not (path.exists() and stamp.exists() and stamp.read_text() == digest):
        say(f"building {name}")
        BUILT.mkdir(exist_ok=True)
        stamp.unlink(missing_ok=True)  # so that an interrupted build is not taken for a whole one
        path.unlink(missing_ok=True)
        with tempfile.TemporaryDirectory() as work:
            make(path, Path(work))
        stamp.write_text(digest)
    return path


def _fingerprint(source):
    if isinstance(source, str):
        return source
    if source.is_dir():
        entries = sorted(entry for entry in source.iterdir() if entry.name != "__pycache__")
        return repr([(entry.name, _fingerprint(entry)) for entry in entries])
    with source.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def empty(folder):
    if folder.exists():
        shutil.rmtree(folder)
    folder.mkdir(parents=True)
    return folder
