"""The gRPC server: the provider, health and reflection on one port."""

from collections.abc import Awaitable, Callable
from time import perf_counter
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2, reflection_pb2_grpc

from autoscaler_adapter._pb import externalgrpc_pb2 as pb
from autoscaler_adapter.config import Config
from autoscaler_adapter.core.model.errors import AdapterError, Code, RefusedError, UnavailableError
from autoscaler_adapter.rpc.access import Access, Context
from autoscaler_adapter.rpc.provider import Provider
from autoscaler_adapter.rpc.tls import Tls
from autoscaler_adapter.telemetry import log, redact
from autoscaler_adapter.telemetry.metrics import RPC_DURATION, RPC_ERRORS
from autoscaler_adapter.util.text import clip, printable

_SERVICE = pb.DESCRIPTOR.services_by_name["CloudProvider"]
SERVICE_NAME: str = _SERVICE.full_name

# Enough to name every machine of a full pool. Parsed, a request can take forty times its size.
MAX_REQUEST_BYTES = 8 * 2**20
_GRACE = 5.0  # longer than any call waits
_ERROR_CODES = (*Code.__members__, "UNAVAILABLE", "INTERNAL")


class Server:
    def __init__(self, config: Config, provider: Provider, access: Access, tls: Tls | None) -> None:
        options = [
            ("grpc.so_reuseport", 0),  # or a second process would silently share the port
            ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
        ]
        self._server = grpc.aio.server(options=options)
        self._health = health.aio.HealthServicer()
        handlers: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {}
        for method in _SERVICE.methods:
            answer = _answering(getattr(provider, method.name), getattr(pb, method.input_type.name))
            handlers[method.name] = grpc.unary_unary_rpc_method_handler(access.guarded(answer))
        generic = grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)
        self._server.add_generic_rpc_handlers([generic])
        mirror = reflection.aio.ReflectionServicer(
            [SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME]
        )
        _guard(self._health, health_pb2.DESCRIPTOR.services_by_name["Health"], access)
        _guard(mirror, reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"], access)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection_pb2_grpc.add_ServerReflectionServicer_to_server(mirror, self._server)  # type: ignore[no-untyped-call]
        wanted = config.grpc.address
        try:
            if tls:
                port = self._server.add_secure_port(wanted, tls.credentials)
            else:
                port = self._server.add_insecure_port(wanted)
        except RuntimeError:
            hint = "stop what listens there, or change grpc.address"
            raise AdapterError(f"cannot listen on {wanted}", hint) from None
        self.address = f"{wanted.rpartition(':')[0]}:{port}"

    async def start(self) -> None:
        await self.set_health(serving=False)
        await self._server.start()

    async def set_health(self, *, serving: bool) -> None:
        states = health_pb2.HealthCheckResponse
        for service in ("", SERVICE_NAME):
            await self._health.set(service, states.SERVING if serving else states.NOT_SERVING)

    async def stop(self) -> None:
        """Refuse new calls, and let those in flight end."""
        await self._health.enter_graceful_shutdown()
        await self._server.stop(_GRACE)


def _guard(servicer: object, service: Any, access: Access) -> None:
    for method in service.methods:
        setattr(servicer, method.name, access.guarded(getattr(servicer, method.name)))


def _answering(
    method: Callable[[Any, Context], Awaitable[bytes]], request_type: Any
) -> Callable[[bytes, Context], Awaitable[bytes]]:
    """The one place where a call's failure becomes a status, and where it is timed."""
    parse = request_type.FromString
    observe = RPC_DURATION.labels(method.__name__).observe
    errors = {code: RPC_ERRORS.labels(method.__name__, code) for code in _ERROR_CODES}

    async def answer(request: bytes, context: Context) -> bytes:
        begun_at = perf_counter()
        try:
            return await method(parse(request), context)
        except RefusedError as refusal:
            code, message = grpc.StatusCode[refusal.code.name], str(refusal)
        except UnavailableError as error:
            code, message = grpc.StatusCode.UNAVAILABLE, str(error)
        except DecodeError:
            code, message = grpc.StatusCode.INVALID_ARGUMENT, f"not a {request_type.__name__}"
        except Exception:
            log.exception("a call crashed", method=method.__name__)
            code, message = grpc.StatusCode.INTERNAL, "a bug in the adapter; its log has the trace"
        finally:
            observe(perf_counter() - begun_at)
        errors[code.name].inc()
        return await context.abort(code, clip(printable(redact(message))))

    return answer
