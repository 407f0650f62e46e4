"""What Hetzner's refusals and failed actions mean."""

import re
from typing import Any

from autoscaler_adapter.drivers import DriverError, ErrorKind

# By code, since one HTTP status has several meanings. A number is a reply without an error body.
_CODES: dict[ErrorKind, tuple[str | int, ...]] = {
    ErrorKind.CAPACITY: ("resource_unavailable", "placement_error", "ip_not_available"),
    ErrorKind.QUOTA: ("resource_limit_exceeded", "placement_group_member_limit_reached"),
    ErrorKind.AUTH: ("unauthorized", "token_readonly", "forbidden", 401, 403),
    ErrorKind.BUSY: ("conflict", "locked", "maintenance"),
    ErrorKind.TRANSIENT: (
        *("server_error", "service_error", "unavailable", "timeout", "bad_gateway"),
        *("unknown_error", "robot_unavailable", "action_failed"),
        *(200, 201, 408, *range(500, 600)),
    ),
}
_HINTS: dict[str | int, str] = {
    "unauthorized": "check driver.token",
    "token_readonly": "use a token with Read & Write permission",
    "resource_limit_exceeded": "ask Hetzner to raise the project's limits",
    "placement_group_member_limit_reached": "lower the max of the pools that use this group",
    "protected": "turn off the server's delete protection",
}
# Hetzner has also sent this with the code `service_error`, which would be retried in vain.
_FULL_GROUP = re.compile(r"placement group .* contains already")


class ApiError(DriverError):
    def __init__(self, code: str | int, message: str, details: dict[str, Any]) -> None:
        self.code = code
        meant = "placement_group_member_limit_reached" if _FULL_GROUP.search(message) else code
        text = f"Hetzner: {message} ({code}){_details(details)}"
        super().__init__(_kind(meant), text, _HINTS.get(meant, ""))


def failed_action(action: dict[str, Any]) -> DriverError:
    """Never retried, since a repeated create would only find the same broken server."""
    error = action["error"] or {"code": "action_failed", "message": "no reason was given"}
    kind = _kind(error["code"])
    message = f"Hetzner: {action['command']} failed: {error['message']} ({error['code']})"
    hint = _HINTS.get(error["code"], "")
    return DriverError(ErrorKind.CAPACITY if kind.passes else kind, message, hint)


def throttled(wait: float) -> DriverError:
    message = "the Hetzner project is over its rate limit"
    hint = "look for other heavy users of its API"
    return DriverError(ErrorKind.BUSY, message, hint, retry_after=wait)


def _kind(code: str | int) -> ErrorKind:
    return next((kind for kind, codes in _CODES.items() if code in codes), ErrorKind.INVALID)


def _details(details: dict[str, Any]) -> str:
    """The fields or limits that an error is about, each with its reasons if it has any."""
    text = ""
    for entry in details.get("fields") or details.get("limits") or ():
        reasons = ", ".join(entry.get("messages") or ())
        text += f" [{entry['name']}: {reasons}]" if reasons else f" [{entry['name']}]"
    return text
