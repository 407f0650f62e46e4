"""Reads `join.args` as a program's flags."""

import re
from collections.abc import Iterable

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
