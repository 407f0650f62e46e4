"""A lock between processes, which the kernel frees however its holder ends."""

import fcntl
from typing import IO


def try_lock(file: IO[str]) -> bool:
    """Take the lock if it is free. It is held until `file` is closed."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
