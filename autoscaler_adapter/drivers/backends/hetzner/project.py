"""A Hetzner Cloud project's API, whose one rate limit all its pools share."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

import hcloud

from autoscaler_adapter.drivers import DriverError, ErrorKind, blocking
from autoscaler_adapter.drivers.backends.hetzner.errors import ApiError, failed_action, throttled

Json = dict[str, Any]
_T = TypeVar("_T")

# A project gets 3,600 requests an hour. Listings take at most a fifth, and so does following
# creates. That leaves the rest to writes, the cloud controller manager and the CSI driver.
SECONDS_PER_PAGE = 5.0
THROTTLED_FOR = 30.0  # the limit refills by one request a second
LOOKUPS_KEPT_FOR = 60.0  # long enough for all the creates of one scale-up

_TIMEOUT = 30.0
_PAGE_SIZE = 50
_ACTIONS_PER_REQUEST = 25
_THROTTLED = ("rate_limit_exceeded", 429)


@dataclass(frozen=True, slots=True)
class Server:
    id: int
    name: str
    status: str
    labels: dict[str, str]
    networks: tuple[int, ...]

    @classmethod
    def parse(cls, server: Json) -> "Server":
        networks = tuple(attached["network"] for attached in server.get("private_net", ()))
        return cls(server["id"], server["name"], server["status"], server["labels"], networks)


class _SharedRead(Generic[_T]):
    """A read whose callers queue up: the first makes it when it is due, and the others share it."""

    def __init__(self) -> None:
        self._due_at = 0.0
        self._turn = asyncio.Lock()
        self._begun = 0
        self._latest: tuple[int, _T | DriverError] | None = None

    async def fresh(self, read: Callable[[], Awaitable[_T]]) -> _T:
        """From a read that begins after this call does. An older one could miss a write."""
        too_early = self._begun
        async with self._turn:
            if self._latest is None or self._latest[0] <= too_early:
                await asyncio.sleep(self._due_at - time.monotonic())
                self._begun += 1
                self._due_at = time.monotonic()
                try:
                    self._latest = self._begun, await read()
                except DriverError as error:
                    self._latest = self._begun, error
            answer = self._latest[1]
        if isinstance(answer, DriverError):
            raise answer
        return answer

    def count_request(self) -> None:
        self._due_at += SECONDS_PER_PAGE


class Project:
    def __init__(self, endpoint: str, token: str, selector: str) -> None:
        self._endpoint, self._token, self._selector = endpoint, token, selector
        self._throttled_until = 0.0
        self._listing = _SharedRead[list[Server]]()
        self._polling = _SharedRead[dict[int, Json]]()
        self._followed: Counter[int] = Counter()
        self._looking_up = asyncio.Lock()
        self._lookups: dict[str, tuple[float, Json]] = {}

    async def servers(self) -> list[Server]:
        """The cluster's servers."""
        return await self._listing.fresh(self._list)

    async def server_named(self, name: str) -> Server | None:
        reply = await self.request("GET", "/servers", params={"name": name})
        return next((server for server in _servers(reply) if server.name == name), None)

    async def follow(self, actions: Sequence[Json]) -> None:
        """Return once all have succeeded, or raise why one failed."""
        for action in actions:  # the later ones wait for the earlier, so polling them is no use
            ended = await self._ended(action)
            if ended["status"] != "success":
                raise failed_action(ended)

    async def look_up(self, path: str, **query: object) -> Json:
        """Read what seldom changes, such as the id of a network."""
        key = f"{path} {query}"
        async with self._looking_up:
            now = time.monotonic()
            self._lookups = {k: kept for k, kept in self._lookups.items() if now < kept[0]}
            if key not in self._lookups:
                reply = await self.request("GET", path, params=query)
                self._lookups[key] = now + LOOKUPS_KEPT_FOR, reply
            return self._lookups[key][1]

    async def request(self, method: str, path: str, **arguments: Any) -> Json:
        if (left := self._throttled_until - time.monotonic()) > 0:
            raise throttled(left)
        try:
            return await blocking(self._send, method, path, **arguments)
        except hcloud.APIException as error:
            if error.code not in _THROTTLED:
                raise ApiError(error.code, error.message or "", error.details or {}) from None
            self._throttled_until = time.monotonic() + THROTTLED_FOR
            raise throttled(THROTTLED_FOR) from None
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

    async def _page(self, number: int) -> Json:
        self._listing.count_request()
        query = {"label_selector": self._selector, "sort": "id:asc", "per_page": _PAGE_SIZE}
        return await self.request("GET", "/servers", params={**query, "page": number})

    async def _ended(self, action: Json) -> Json:
        followed = Counter([action["id"]])
        self._followed += followed
        try:
            while action["status"] == "running":
                action = await self._polled(action)
        finally:
            self._followed -= followed
        return action

    async def _polled(self, action: Json) -> Json:
        try:
            if latest := (await self._polling.fresh(self._poll)).get(action["id"]):
                return latest
            cause = "Hetzner does not show it"
        except DriverError as error:
            if error.fault.kind.passes:
                return action
            cause = error.fault.message
        # The server may be well, so this must not fail its machine.
        message = f"the outcome of {action['command']} is unknown: {cause}"
        raise DriverError(ErrorKind.TRANSIENT, message)

    async def _poll(self) -> dict[int, Json]:
        ids, actions = sorted(self._followed), []
        for start in range(0, len(ids), _ACTIONS_PER_REQUEST):
            self._polling.count_request()
            query = {"id": ids[start : start + _ACTIONS_PER_REQUEST]}
            actions += (await self.request("GET", "/actions", params=query))["actions"]
        return {action["id"]: action for action in actions}

    def _send(self, method: str, path: str, **arguments: Any) -> Json:
        client = hcloud.Client(self._token, self._endpoint, "autoscaler-adapter", timeout=_TIMEOUT)
        # The SDK has no public switch for its retries. They sleep in this thread, so they would go
        # on writing after a cancellation, and go on asking while the project is throttled.
        client._client._retry_max_retries = 0
        with client._client._session:
            return client.request(method, path, **arguments)


_projects: WeakValueDictionary[tuple[str, str, str], Project] = WeakValueDictionary()


def shared_project(endpoint: str, token: str, selector: str) -> Project:
    return _projects.setdefault((endpoint, token, selector), Project(endpoint, token, selector))


def _servers(reply: Json) -> list[Server]:
    return [Server.parse(server) for server in reply["servers"]]
