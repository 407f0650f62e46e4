"""A Hetzner Cloud project's API, whose one rate limit all its pools share."""

import asyncio
import time
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import hcloud

from autoscaler_adapter.drivers import DriverError, ErrorKind, blocking

# A project gets 3,600 requests an hour. Listings take at most a fifth, which leaves the rest to
# writes, the cloud controller manager and the CSI driver.
SECONDS_PER_PAGE = 5.0
THROTTLED_FOR = 30.0  # the limit refills by one request a second

_TIMEOUT = 30.0
_PAGE_SIZE = 50
_THROTTLED = ("rate_limit_exceeded", 429)
# By code, since one HTTP status has several meanings. A number is a reply without an error body.
_CODES: dict[ErrorKind, tuple[str | int, ...]] = {
    ErrorKind.CAPACITY: ("resource_unavailable", "placement_error"),
    ErrorKind.QUOTA: ("resource_limit_exceeded",),
    ErrorKind.AUTH: ("unauthorized", "token_readonly", "forbidden", 401, 403),
    ErrorKind.BUSY: ("conflict", "locked", "maintenance"),
    ErrorKind.TRANSIENT: (
        *("server_error", "service_error", "unavailable", "timeout", "bad_gateway"),
        *("unknown_error", "robot_unavailable"),
        *(200, 201, 408, *range(500, 600)),
    ),
}
_HINTS: dict[str | int, str] = {
    "unauthorized": "check driver.token",
    "token_readonly": "use a token with Read & Write permission",
    "resource_limit_exceeded": "ask Hetzner to raise the project's limits",
    "protected": "turn off the server's delete protection",
}


class ApiError(DriverError):
    def __init__(self, error: hcloud.APIException) -> None:
        self.code = error.code
        kind = next((k for k, codes in _CODES.items() if error.code in codes), ErrorKind.INVALID)
        message = f"Hetzner: {error.message} ({error.code}){_details(error.details or {})}"
        super().__init__(kind, message, _HINTS.get(error.code, ""))


@dataclass(frozen=True, slots=True)
class Server:
    id: int
    name: str
    status: str
    labels: dict[str, str]


class Project:
    def __init__(self, endpoint: str, token: str, selector: str) -> None:
        self._endpoint, self._token, self._selector = endpoint, token, selector
        self._throttled_until = 0.0
        self._list_at = 0.0
        self._listing = asyncio.Lock()
        self._listings_begun = 0
        self._latest: tuple[int, list[Server] | DriverError] = (0, [])

    async def servers(self) -> list[Server]:
        """The cluster's servers, from a listing that begins after this call does.

        An older listing could miss the caller's latest writes. Callers queue up: the first one
        lists when the next listing is due, and the others share its result.
        """
        too_early = self._listings_begun
        async with self._listing:
            if self._latest[0] <= too_early:
                await asyncio.sleep(self._list_at - time.monotonic())
                self._refuse_while_throttled()
                self._listings_begun += 1
                self._list_at = time.monotonic()
                try:
                    self._latest = self._listings_begun, await self._list()
                except DriverError as error:
                    self._latest = self._listings_begun, error
            answer = self._latest[1]
        if isinstance(answer, DriverError):
            raise answer
        return answer

    async def server_named(self, name: str) -> Server | None:
        reply = await self.request("GET", "/servers", params={"name": name})
        return next((server for server in _servers(reply) if server.name == name), None)

    async def request(self, method: str, path: str, **arguments: Any) -> dict[str, Any]:
        self._refuse_while_throttled()
        try:
            return await blocking(self._send, method, path, **arguments)
        except hcloud.APIException as error:
            if error.code not in _THROTTLED:
                raise ApiError(error) from None
            self._throttled_until = time.monotonic() + THROTTLED_FOR
            raise _throttled(THROTTLED_FOR) from None
        except OSError as error:
            message = f"no answer from {self._endpoint}: {error}"
            raise DriverError(ErrorKind.TRANSIENT, message) from None

    async def _list(self) -> list[Server]:
        """Find the last page, then read back to the first.

        A deletion moves servers towards the first page, so reading forwards would skip one. This
        way it is only seen twice. New servers come last, and move none.
        """
        number = 1
        reply = await self._page(number)
        while (pages := reply["meta"]["pagination"])["next_page"]:
            number = max(pages["next_page"], pages["last_page"] or 0)
            reply = await self._page(number)
        servers = _servers(reply)
        for earlier in range(number - 1, 0, -1):
            servers += _servers(await self._page(earlier))
        return list({server.id: server for server in servers}.values())

    async def _page(self, number: int) -> dict[str, Any]:
        self._list_at += SECONDS_PER_PAGE
        query = {"label_selector": self._selector, "sort": "id:asc", "per_page": _PAGE_SIZE}
        return await self.request("GET", "/servers", params={**query, "page": number})

    def _refuse_while_throttled(self) -> None:
        if (left := self._throttled_until - time.monotonic()) > 0:
            raise _throttled(left)

    def _send(self, method: str, path: str, **arguments: Any) -> dict[str, Any]:
        client = hcloud.Client(self._token, self._endpoint, "autoscaler-adapter", timeout=_TIMEOUT)
        # The SDK has no public switch for its retries. They sleep in this thread, so they would go
        # on writing after a cancellation, and go on asking while the project is throttled.
        client._client._retry_max_retries = 0
        with client._client._session:
            return client.request(method, path, **arguments)


_projects: WeakValueDictionary[tuple[str, str, str], Project] = WeakValueDictionary()


def shared_project(endpoint: str, token: str, selector: str) -> Project:
    return _projects.setdefault((endpoint, token, selector), Project(endpoint, token, selector))


def _details(details: dict[str, Any]) -> str:
    """The fields or limits that an error is about, each with its reasons if it has any."""
    text = ""
    for entry in details.get("fields") or details.get("limits") or ():
        reasons = ", ".join(entry.get("messages") or ())
        text += f" [{entry['name']}: {reasons}]" if reasons else f" [{entry['name']}]"
    return text


def _servers(reply: dict[str, Any]) -> list[Server]:
    return [Server(s["id"], s["name"], s["status"], s["labels"]) for s in reply["servers"]]


def _throttled(wait: float) -> DriverError:
    message = "the Hetzner project is over its rate limit"
    hint = "look for other heavy users of its API"
    return DriverError(ErrorKind.BUSY, message, hint, retry_after=wait)
