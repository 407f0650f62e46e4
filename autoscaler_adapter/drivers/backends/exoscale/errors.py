"""What Exoscale's refusals and failed operations mean."""

import re
from contextlib import suppress
from typing import Any

from requests import Response

from autoscaler_adapter.drivers import DriverError, ErrorKind

_THROTTLED_FOR = 1.0  # unless the reply says how long

_BY_STATUS = {
    401: ErrorKind.AUTH,
    403: ErrorKind.AUTH,
    408: ErrorKind.TRANSIENT,
    409: ErrorKind.BUSY,
    429: ErrorKind.BUSY,
}
_BY_REASON = {
    "busy": ErrorKind.BUSY,
    "conflict": ErrorKind.BUSY,
    "forbidden": ErrorKind.AUTH,
    "incorrect": ErrorKind.INVALID,
    "not-found": ErrorKind.INVALID,
    "unsupported": ErrorKind.INVALID,
    "partial": ErrorKind.CAPACITY,
    "unavailable": ErrorKind.CAPACITY,
}
# These have no status or reason of their own, so the text decides.
_BY_TEXT = {
    "locked by nodepool": ErrorKind.BUSY,  # a new owner, which the next attempt looks up
    r"rate.?limit": ErrorKind.BUSY,
    r"quota|limit.*(exceeded|reached)|maximum number of resources": ErrorKind.QUOTA,
    r"usage of resource .* exceeded": ErrorKind.QUOTA,
    r"(insufficient|not enough) capacity": ErrorKind.CAPACITY,
}
_HINTS = {
    ErrorKind.AUTH: "check apiKey, apiSecret, the key's IAM role and this host's clock",
    ErrorKind.QUOTA: "ask Exoscale for a higher quota, or lower the pool's max",
}


def refused(call: str, response: Response) -> DriverError:
    status, text = response.status_code, _text(response)
    wait = _THROTTLED_FOR if status == 429 else 0.0
    with suppress(ValueError, LookupError, TypeError):
        wait = float(response.headers.get("Retry-After") or response.json()["retry_after"])
    kind = ErrorKind.TRANSIENT if status >= 500 else _BY_STATUS.get(status, ErrorKind.INVALID)
    if status == 409 or not kind.passes:
        kind = _by_text(text) or kind
    hint = "check the zone and the id" if status == 404 else _HINTS.get(kind, "")
    return DriverError(kind, f"{call} answered {status}: {text}", hint, retry_after=wait)


def _text(response: Response) -> str:
    """The API has two forms of error: a plain message, and the problem details of RFC 9457."""
    try:
        body = response.json()
        text = next(str(body[k]) for k in ("message", "error", "detail", "title") if body.get(k))
    except (ValueError, AttributeError, StopIteration):
        return response.text
    entries = body.get("errors")
    if not (entries and isinstance(entries, list)):
        return text
    return f"{text} ({', '.join(map(_entry_text, entries))})"


def _entry_text(entry: object) -> str:
    if not isinstance(entry, dict):
        return str(entry)
    return ": ".join(str(entry[key]) for key in ("location", "detail") if entry.get(key))


def failed(call: str, operation: dict[str, Any]) -> DriverError:
    reason, text = operation.get("reason") or operation["state"], operation.get("message") or ""
    kind = ErrorKind.TRANSIENT
    if operation["state"] == "failure":
        kind = _by_text(text) or _BY_REASON.get(reason, kind)
    if kind is ErrorKind.CAPACITY and call.startswith("evict"):
        kind = ErrorKind.TRANSIENT  # some of the members may have gone
    message = f"{call} failed ({reason}): {text or 'Exoscale gave no details'}"
    return DriverError(kind, message, _HINTS.get(kind, ""))


def _by_text(text: str) -> ErrorKind | None:
    return next((k for words, k in _BY_TEXT.items() if re.search(words, text, re.IGNORECASE)), None)
