"""What Proxmox's refusals and failed tasks mean. Most have the status 500, so the text decides."""

import re

from autoscaler_adapter.drivers import DriverError, ErrorKind

_STATUSES = {
    400: (ErrorKind.INVALID, ""),
    401: (ErrorKind.AUTH, "check driver.tokenID and driver.tokenSecret, and the token's expiry"),
    403: (ErrorKind.AUTH, "grant that to the token"),
    404: (ErrorKind.INVALID, "check driver.endpoint"),
    429: (ErrorKind.BUSY, ""),
    501: (ErrorKind.INVALID, "check driver.endpoint"),
}
_NO_ROOM = (
    *("no space left", "out of space", "insufficient free space", "free space in thin pool"),
    *("disk quota exceeded", "cannot allocate memory"),
)
_MISCONFIGURED = (
    *("storage '[^']*' (does not|is disabled|is not available)", "can't upload to storage type"),
    *("can't clone", "clone feature is not", "bridge '[^']*' does not exist", "only root can"),
    *("protection mode enabled", "kvm virtualisation configured, but not available"),
)
_MESSAGES = (
    (r"already exists|file exists", ErrorKind.BUSY, "the VMID was taken meanwhile"),
    (r"lock request timeout|can't lock file", ErrorKind.BUSY, "if it lasts, lower concurrency"),
    (r"is locked|no quorum|is running - destroy failed", ErrorKind.BUSY, ""),
    ("|".join(_NO_ROOM), ErrorKind.CAPACITY, ""),
    (r"linked clone feature is not", ErrorKind.INVALID, "set driver.storage for full clones"),
    ("|".join(_MISCONFIGURED), ErrorKind.INVALID, ""),
)


class ApiError(DriverError):
    """`status` is 0 for a task that failed."""

    def __init__(self, doing: str, message: str, status: int = 0) -> None:
        self.status = status
        self.no_such_vm = bool(re.search(r"Configuration file '.*' does not exist", message))
        by_text = ((k, hint) for text, k, hint in _MESSAGES if re.search(text, message.lower()))
        kind, hint = _STATUSES.get(status) or next(by_text, (ErrorKind.TRANSIENT, ""))
        if re.search(r"pool '.*' does not exist", message):  # it comes as a refused permission
            kind, hint = ErrorKind.INVALID, "create it, or correct driver.resourcePool"
        source = f"HTTP {status}" if status else "see the task's log in Proxmox"
        super().__init__(kind, f"cannot {doing}: {' '.join(message.split())} ({source})", hint)
