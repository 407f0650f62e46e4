"""The connection to the API server, and the wording of its failures."""

import asyncio
from base64 import b64decode
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from pathlib import Path
from typing import NamedTuple

import httpx2
from lightkube import ApiError, AsyncClient, ConfigError, KubeConfig, SingleConfig

from autoscaler_adapter.config import KubernetesConfig
from autoscaler_adapter.core.model.errors import AdapterError
from autoscaler_adapter.telemetry import redact, register_secret
from autoscaler_adapter.util.text import clip

TIMEOUT = 10.0
_LONGEST_CAUSE = 400


class KubeError(AdapterError):
    """`status` is the HTTP status, or 0 where the API server gave none."""

    def __init__(self, cause: str, hint: str, status: int = 0) -> None:
        super().__init__(clip(redact(cause), _LONGEST_CAUSE), hint)
        self.status = status

    @property
    def stops_everything(self) -> bool:
        """Whether no other request would fare better."""
        return self.status in (0, 401, 429)

    @property
    def refused(self) -> bool:
        """Whether the request certainly had no effect."""
        return httpx2.codes.is_client_error(self.status)


class Kube(NamedTuple):
    http: httpx2.AsyncClient  # lightkube's own, since it cannot send a delete's precondition
    namespace: str  # that of the adapter's pod, or of the kubeconfig's context
    credentials: SingleConfig


@asynccontextmanager
async def connect(config: KubernetesConfig, timeout: float = TIMEOUT) -> AsyncIterator[Kube]:
    """Read the credentials. Nothing is sent yet; put each request inside `explained`."""
    client = await asyncio.to_thread(_open, config, timeout)
    async with aclosing(client._client._client) as http:
        yield Kube(http, client.namespace, client.config)


def trusted_ca(kube: Kube) -> bytes:
    """The PEM that the API server's certificate is checked against. It may read a file."""
    cluster = kube.credentials.cluster
    with explained("read the cluster's CA"):
        if cluster.certificate_auth:
            return Path(kube.credentials.abs_file(cluster.certificate_auth)).read_bytes()
        if cluster.certificate_auth_data:
            return b64decode(cluster.certificate_auth_data)
    raise AdapterError("the kubeconfig names no CA for machines to pin", "set join.caFile")


@contextmanager
def explained(doing: str) -> Iterator[None]:
    """Turn a request's failure into a `KubeError`. `doing` completes "cannot ..."."""
    try:
        yield
    except ApiError as error:
        raise refusal(doing, error.status.code or 0, error.status.message or "") from None
    except httpx2.HTTPStatusError as error:
        response = error.response
        status = ApiError(request=error.request, response=response).status
        raise refusal(doing, response.status_code, status.message or "") from None
    except (httpx2.TimeoutException, TimeoutError):
        cause = f"cannot {doing}: the API server did not answer in time"
        raise KubeError(cause, "check its health and the network path to it") from None
    except ConfigError as error:
        raise KubeError(f"cannot {doing}: {error}", "correct the credentials") from None
    except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError) as error:
        cause = f"cannot {doing}: {str(error) or type(error).__name__}"
        hint = "check that the API server is up, and the address and CA that `kubernetes` gives"
        raise KubeError(cause, hint) from None


def refusal(doing: str, status: int, message: str) -> KubeError:
    hint = {
        401: "renew the credentials that `kubernetes` gives",
        403: "grant that to the adapter's account",
    }.get(status, "see the API server's log")
    return KubeError(f"cannot {doing}: {message.strip()} (HTTP {status})", hint, status)


def _open(config: KubernetesConfig, timeout: float) -> AsyncClient:
    path = config.kubeconfig
    try:
        context = (KubeConfig.from_file(path) if path else KubeConfig.from_service_account()).get()
        if context is None or context.user is None:
            raise ConfigError("its current context has no user")
        for secret in (context.user.token, context.user.password, context.user.client_key_data):
            register_secret(secret or "")
        return AsyncClient(context, timeout=httpx2.Timeout(timeout))
    except Exception as error:  # lightkube raises all kinds of errors for a malformed file
        # A parser's message may quote the file, and so a token.
        why = str(error) if isinstance(error, ConfigError | OSError) else "it is malformed"
        if path:
            hint = "point kubernetes.kubeconfig at a file that kubectl accepts"
            raise KubeError(f"cannot use the kubeconfig {path}: {why}", hint) from None
        hint = "mount its token, or outside a cluster set kubernetes.kubeconfig"
        raise KubeError(f"cannot use the pod's service account: {why}", hint) from None
