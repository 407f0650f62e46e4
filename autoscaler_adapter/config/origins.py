"""Reports a value that pools share once, at the place where it was typed."""

from collections.abc import Iterable
from dataclasses import replace

from autoscaler_adapter.config.document import Item
from autoscaler_adapter.config.problems import Problem
from autoscaler_adapter.util.text import some


def at_origins(document: Item, problems: Iterable[Problem]) -> list[Problem]:
    """`document` has its defaults merged. A problem names its pools, unless all of them have it."""
    pools_of: dict[Problem, dict[int, None]] = {}
    moved = set()
    for problem in problems:
        origin = _at_origin(document, problem)
        pools = pools_of.setdefault(origin, {})
        match problem.keys:
            case ("pools", int(index), *_):
                pools[index] = None
                if origin != problem:
                    moved.add(origin)
    listed = document.child("pools")
    count = len(listed.value) if listed else 0
    return [
        _naming(document, pools, problem) if problem in moved and len(pools) < count else problem
        for problem, pools in pools_of.items()
    ]


def _at_origin(document: Item, problem: Problem) -> Problem:
    item, found = document.locate(problem.keys)
    if item.line != problem.line or found != problem.keys[: len(found)]:
        return problem
    if item.alias_of and not problem.cause.startswith("unknown key"):
        item = item.alias_of
    return replace(problem, line=item.line, keys=item.typed_at + problem.keys[len(found) :])


def _naming(document: Item, pools: Iterable[int], problem: Problem) -> Problem:
    names = []
    for index in pools:
        name = document.find("pools", index, "name")
        names.append(name.value if name and isinstance(name.value, str) else f"pools[{index}]")
    which = f"the pool{'s' if len(names) > 1 else ''} {some(names)}"
    return replace(problem, cause=f"for {which}: {problem.cause}")
