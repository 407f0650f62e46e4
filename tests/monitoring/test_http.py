import asyncio
from contextlib import ExitStack, closing, suppress
from http import HTTPStatus

import pytest

from autoscaler_adapter.core.model.errors import AdapterError
from autoscaler_adapter.http.probes import Probes
from autoscaler_adapter.http.server import MAX_CONNECTIONS, Reply, listening


async def long_page():
    return Reply(HTTPStatus.OK, bytes(16 * 2**20))


async def broken_page():
    raise ValueError


@pytest.fixture
async def address():
    routes = {"/healthz": Probes().healthz, "/long": long_page, "/broken": broken_page}
    async with listening("127.0.0.1:0", routes) as address:
        yield address


async def send(address, data):
    reader, writer = await asyncio.open_connection(*address.split(":"))
    writer.write(data)
    return reader, writer


def request(line):
    return f"{line} HTTP/1.1\r\nHost: test\r\n\r\n".encode()


async def ask(address, data):
    reader, writer = await send(address, data)
    with closing(writer):
        head, _, body = (await reader.read()).partition(b"\r\n\r\n")
    return int(head.split()[1]), body


@pytest.mark.parametrize(
    ("data", "answer"),
    [
        (request("GET /healthz?verbose"), (200, b"ok\n")),
        (request("HEAD /healthz"), (200, b"")),
        (request("POST /healthz"), (405, b"use GET\n")),
        (request("GET /"), (404, b"the paths are /healthz, /long, /broken\n")),
        (request("GET /broken"), (500, b"a bug; the log has the trace\n")),
        (b"\x16\x03\x01 a TLS client", (400, b"this port speaks HTTP/1\n")),
    ],
)
async def test_each_request_gets_a_plain_answer(address, data, answer):
    assert await ask(address, data) == answer


async def test_clients_that_stall_hold_up_neither_a_probe_nor_shutdown():
    routes = {"/healthz": Probes().healthz, "/long": long_page}
    with ExitStack() as clients:
        async with asyncio.timeout(20), listening("127.0.0.1:0", routes) as address:
            readers = []
            for data in [b"GET /hea"] * MAX_CONNECTIONS + [request("GET /long")]:
                reader, writer = await send(address, data)
                clients.callback(writer.close)
                readers.append(reader)
            await readers[-1].readline()
            assert await ask(address, request("GET /healthz")) == (200, b"ok\n")
            with suppress(ConnectionResetError):
                assert await readers[0].read() == b""


async def test_a_port_in_use_is_a_clear_error(address):
    with pytest.raises(AdapterError, match=r"in use.*change http\.address"):
        async with listening(address, {}):
            pass


async def test_a_replica_that_is_stopping_is_alive_but_not_ready():
    probes = Probes()
    probes.mark_serving()
    probes.mark_stopping()
    assert [(await probes.healthz()).status, (await probes.readyz()).status] == [200, 503]
