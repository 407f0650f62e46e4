"""Who is calling, and whether they may. Any certificate from the client CA passes the handshake."""

import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar, cast

import grpc
from cryptography import x509

from autoscaler_adapter.config import Config
from autoscaler_adapter.telemetry import log
from autoscaler_adapter.util.text import clip, printable, some

Context = grpc.aio.ServicerContext[Any, Any]
_Method = TypeVar("_Method", bound=Callable[[Any, Context], Any])

_CERTIFICATES_REMEMBERED = 256
_NAMES = (x509.DNSName, x509.UniformResourceIdentifier, x509.RFC822Name, x509.IPAddress)


@dataclass(frozen=True, slots=True)
class _Client:
    identity: str  # the name that is allowed, if it has one
    refusal: str = ""
    end_at: float = 0.0


class Access:
    def __init__(self, config: Config, expires: Callable[[float, str], None]) -> None:
        """`expires` is told of the latest client's certificate."""
        self._expires = expires
        self._allowed: frozenset[str] | None = None
        self._latest: _Client | None = None
        self._client_of = lru_cache(_CERTIFICATES_REMEMBERED)(self._identify)
        self.configure(config)

    def configure(self, config: Config) -> None:
        """It holds from the next call on, on open connections too."""
        if config.grpc.tls:
            self._allowed = frozenset(config.grpc.tls.allowed_clients)
            self._client_of.cache_clear()

    def guarded(self, method: _Method) -> _Method:
        """`method`, for allowed clients only. In plaintext there is nothing to check."""
        if self._allowed is None:
            return method

        async def call(request: Any, context: Context) -> Any:
            if self._client(context) is not self._latest:  # which was admitted under this config
                await self._admit(context)
            return await method(request, context)

        async def stream(request: Any, context: Context) -> AsyncIterator[Any]:
            await self._admit(context)
            async for reply in method(request, context):
                yield reply

        return cast(_Method, stream if inspect.isasyncgenfunction(method) else call)

    def caller(self, context: Context) -> str:
        """The caller's name for history. In plaintext, its address without the changing port."""
        if self._allowed is None:
            scheme, _, address = context.peer().partition(":")
            return "grpc:" + (scheme if scheme == "unix" else address.rpartition(":")[0])
        return "grpc:" + self._client(context).identity

    async def _admit(self, context: Context) -> None:
        client = self._client(context)
        if client.refusal:
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, client.refusal)
        if client is not self._latest:
            self._latest = client
            self._expires(client.end_at, f"the client certificate of {client.identity}")

    def _client(self, context: Context) -> _Client:
        # By certificate, not by address: another client may come to dial from the same port.
        return self._client_of(*context.auth_context().get("x509_pem_cert", (b"",)))

    def _identify(self, pem: bytes) -> _Client:
        names: list[str] = []
        with suppress(ValueError, x509.DuplicateExtension, x509.UnsupportedGeneralNameType):
            certificate = x509.load_pem_x509_certificate(pem)
            names = _names(certificate)
        for name in names:
            if name in (self._allowed or ()):
                return _Client(name, end_at=certificate.not_valid_after_utc.timestamp())
        has = clip(printable(some(names))) or "no readable name"
        log.warning("refused a client that is not in grpc.tls.allowedClients", names=has)
        hint = "add one of its names to grpc.tls.allowedClients"
        return _Client("", f"the client certificate ({has}) is not allowed; {hint}")


def _names(certificate: x509.Certificate) -> list[str]:
    common = certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
    names = [str(attribute.value) for attribute in common]
    with suppress(x509.ExtensionNotFound):
        others = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        names += [str(name.value) for name in others if isinstance(name, _NAMES)]
    return names
