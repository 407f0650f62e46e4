"""Checks a part of the file against a model, and words what is wrong for the file's author."""

from collections.abc import Callable, Container, Iterator, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import TypeVar, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from autoscaler_adapter.config.document import Item
from autoscaler_adapter.config.fields import Settings
from autoscaler_adapter.config.problems import KeyPath, Problem
from autoscaler_adapter.config.references import Resolver, has_reference

S = TypeVar("S", bound=Settings)

# Listing more errors than this would take hundreds of megabytes.
_MAX_ERRORS = 20_000

# By pydantic's type of error or, failing that, by its first word.
_WORDING = {
    "missing": "missing; add this key, with a value",
    "bool": "neither true nor false; write one of the two",
    "int": "not a whole number; write one such as 3",
    "float": "not a number; write one such as 0.5",
    "finite": "not a number; write one such as 0.5",
    "string_type": "not text; write a single value, in quotes if it holds punctuation",
    "string_too_short": "too short; write {min_length} or more characters",
    "list": "not a list; write [a, b], or one `- item` to a line",
    "tuple": "not a list; write [a, b], or one `- item` to a line",
    "dict": "not a mapping; write `key: value` lines, with a space after each colon",
    "model": "not a mapping; write `key: value` lines, with a space after each colon",
    "literal": "not a known value; write {expected}",
    "enum": "not a known value; write {expected}",
    "greater_than": "too small; write more than {gt}",
    "greater_than_equal": "too small; write at least {ge}",
    "less_than": "too large; write less than {lt}",
    "less_than_equal": "too large; write at most {le}",
    "too_short": "too few entries; give at least {min_length}",
    "too_long": "too many entries; give at most {max_length}",
    "value_error": "{error}",
}


def validate(
    model: type[S],
    item: Item,
    keys: KeyPath,
    folder: Path,
    optional: Callable[[KeyPath], bool] = lambda _: False,
) -> tuple[S | None, list[Problem]]:
    """Resolve and check `item`, which the file has at `keys`. Any problem means no result.

    Where `optional` says so, a `${...}` that cannot be resolved is no problem.
    """
    resolver = Resolver(folder)
    data = resolver.resolve(item, keys)
    problems = [problem for problem in resolver.problems if not optional(problem.keys)]
    try:
        result = model.model_validate(data, context={"folder": folder}, by_name=False)
    except ValidationError as error:
        if error.error_count() > _MAX_ERRORS:
            message = f"holds {error.error_count():,} mistakes; is this the right file?"
            return None, [Problem(item.line, keys, message)]
        details = error.errors(include_url=False)
        unresolved = {problem.keys for problem in problems}
        found = [p for p in _problems(model, item, keys, details) if p.keys not in unresolved]
        return None, problems + found
    return (None if problems else result), problems


def _problems(
    model: type[Settings], root: Item, keys: KeyPath, details: Sequence[ErrorDetails]
) -> Iterator[Problem]:
    misspelled = set()
    with_wrong_entries = {d["loc"][:end] for d in details for end in range(len(d["loc"]))}
    # Unknown keys go first: the key that one of them stands for is not reported missing too.
    for detail in sorted(details, key=lambda detail: detail["type"] != "extra_forbidden"):
        location = detail["loc"]
        item, path = root.locate(location)
        if detail["type"] == "extra_forbidden":
            known = _known_keys(model, location[:-1])
            if nearest := _nearest(str(location[-1]), known):
                misspelled.add((*location[:-1], nearest))
                hint = f"did you mean {nearest}?"
            else:
                hint = f"the keys here are {', '.join(known)}" if known else "remove it"
            yield Problem(item.line, keys + path, f"unknown key; {hint}")
        elif location not in misspelled and not _follows_from_another(detail, with_wrong_entries):
            path = location if detail["type"] == "missing" else path
            yield Problem(item.line, keys + path, _message(detail, item))


def _follows_from_another(detail: ErrorDetails, with_wrong_entries: Container[KeyPath]) -> bool:
    """Pydantic also calls a tuple too short when it is only that its entries are wrong."""
    return detail["type"] == "too_short" and detail["loc"] in with_wrong_entries


def _message(detail: ErrorDetails, item: Item) -> str:
    kind = detail["type"]
    wording = _WORDING.get(kind) or _WORDING.get(kind.partition("_")[0])
    message = wording.format_map(detail.get("ctx", {})) if wording else detail["msg"]
    if isinstance(item.value, str) and has_reference(item.value):
        return message.replace(repr(detail["input"]), f"the value of {item.value}")
    return message


def _known_keys(model: type[Settings], location: KeyPath) -> list[str]:
    for key in location:
        for field in model.model_fields.values():
            if field.alias == key:
                model = next(_models_in(field.annotation), model)
                break
    return [field.alias or name for name, field in model.model_fields.items()]


def _models_in(annotation: object) -> Iterator[type[Settings]]:
    for argument in get_args(annotation):
        yield from _models_in(argument)
    if (
        not get_args(annotation)
        and isinstance(annotation, type)
        and issubclass(annotation, Settings)
    ):
        yield annotation


def _nearest(key: str, known: Sequence[str]) -> str | None:
    by_lower_case = {name.lower(): name for name in known}
    matches = get_close_matches(key[:100].lower(), by_lower_case, n=1)
    return by_lower_case[matches[0]] if matches else None
