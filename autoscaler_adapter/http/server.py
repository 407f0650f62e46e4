"""A small HTTP server: fixed paths, and one GET or HEAD for each connection."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from http import HTTPStatus

import h11
import structlog

from autoscaler_adapter.config.fields import split_address
from autoscaler_adapter.core.model.errors import AdapterError

MAX_CONNECTIONS = 64
_MAX_HEAD_BYTES = 16 * 2**10
_TIMEOUT = 30.0

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class Reply:
    status: HTTPStatus
    body: bytes
    content_type: str = "text/plain; charset=utf-8"


Routes = Mapping[str, Callable[[], Awaitable[Reply]]]


@asynccontextmanager
async def listening(address: str, routes: Routes) -> AsyncIterator[str]:
    """Serve `routes`, which may still grow. Yields the address, with the port that it got."""
    clients: dict[asyncio.Task[None], asyncio.StreamWriter] = {}  # oldest first

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # The oldest makes way, so that idle connections cannot shut out the kubelet's probe.
        if len(clients) >= MAX_CONNECTIONS:
            clients.pop(next(iter(clients))).transport.abort()
        task = asyncio.create_task(_converse(reader, writer, routes))
        clients[task] = writer
        task.add_done_callback(lambda done: clients.pop(done, None))

    host, port = split_address(address)
    try:
        server = await asyncio.start_server(accept, sock=_bound(host, port))
    except OSError as error:
        cause = (
            error.strerror if isinstance(error, socket.gaierror) else os.strerror(error.errno or 0)
        )
        hint = "stop what listens there, or change http.address"
        raise AdapterError(f"cannot listen on {address} ({cause}); {hint}") from None
    try:
        yield f"{address.rpartition(':')[0]}:{server.sockets[0].getsockname()[1]}"
    finally:
        server.close()
        for writer in clients.values():
            writer.transport.abort()
        await asyncio.gather(*clients)


def _bound(host: str, port: int) -> socket.socket:
    """As with gRPC, `[::]` takes IPv4 too."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    both = host == "::" and socket.has_dualstack_ipv6()
    return socket.create_server((host, port), family=family, dualstack_ipv6=both)


async def _converse(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, routes: Routes
) -> None:
    connection = h11.Connection(h11.SERVER, _MAX_HEAD_BYTES)
    try:
        async with asyncio.timeout(_TIMEOUT):
            try:
                while (request := connection.next_event()) is h11.NEED_DATA:
                    connection.receive_data(await reader.read(_MAX_HEAD_BYTES))
            except h11.RemoteProtocolError as error:
                reply = Reply(HTTPStatus(error.error_status_hint), b"this port speaks HTTP/1\n")
                writer.write(_encoded(connection, reply, with_body=True))
            else:
                if isinstance(request, h11.Request) and not writer.is_closing():
                    reply = await _answer(request, routes)
                    writer.write(_encoded(connection, reply, with_body=request.method != b"HEAD"))
            writer.close()
            await writer.wait_closed()
    except (OSError, RuntimeError):  # it timed out or left; uvloop raises the second for a write
        writer.transport.abort()


async def _answer(request: h11.Request, routes: Routes) -> Reply:
    path = request.target.partition(b"?")[0].decode("ascii", "replace")
    if path not in routes:
        return Reply(HTTPStatus.NOT_FOUND, f"the paths are {', '.join(routes)}\n".encode())
    if request.method not in (b"GET", b"HEAD"):
        return Reply(HTTPStatus.METHOD_NOT_ALLOWED, b"use GET\n")
    try:
        return await routes[path]()
    except Exception:
        log.exception("a page crashed", path=path)
        return Reply(HTTPStatus.INTERNAL_SERVER_ERROR, b"a bug; the log has the trace\n")


def _encoded(connection: h11.Connection, reply: Reply, *, with_body: bool) -> bytes:
    headers = {
        "Content-Type": reply.content_type,
        "Content-Length": str(len(reply.body)),
        "Allow": "GET, HEAD",
        "Connection": "close",
    }
    head = h11.Response(
        status_code=reply.status, reason=reply.status.phrase, headers=list(headers.items())
    )
    return connection.send(head) + (reply.body if with_body else b"")
