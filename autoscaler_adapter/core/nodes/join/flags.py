"""Reads `join.args` as a program's flags."""

import re
from collections.abc import Iterable

# Beside a config file, `kubeadm join` refuses all flags but a few. Two more go into the file.
KUBEADM_FLAGS = ("ignore-preflight-errors", "skip-phases", "v")
KUBEADM_FLAGS_IN_FILE = {
    "cri-socket": ("nodeRegistration", "criSocket"),
    "patches": ("patches", "directory"),
}

_FLAG = re.compile(r"--?(?P<name>[A-Za-z][\w-]*)(=(?P<value>.*))?", re.ASCII | re.DOTALL)


def parse_flags(args: Iterable[str]) -> list[tuple[str, str]]:
    """Each flag's name and value. The value may be the next argument; without one it is `true`."""
    flags: list[tuple[str, str]] = []
    open_for_value = False
    for arg in args:
        if flag := _FLAG.fullmatch(arg):
            open_for_value = flag["value"] is None
            flags.append((flag["name"], "true" if open_for_value else flag["value"]))
        elif open_for_value and not arg.startswith("-"):
            open_for_value = False
            flags[-1] = (flags[-1][0], arg)
        else:
            raise ValueError(
                "holds an entry that is not one flag; "
                "write each as --name=value, in quotes if it has a comma"
            )
    return flags
