"""Calls to AWS's APIs, with one pool's credentials, region and endpoint."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import urlsplit

import boto3
from botocore import exceptions
from botocore.client import BaseClient
from botocore.config import Config
from botocore.loaders import create_loader
from botocore.session import Session

from autoscaler_adapter.drivers import ErrorKind, blocking
from autoscaler_adapter.drivers.backends.aws.errors import driver_error

Json = dict[str, Any]
_T = TypeVar("_T")

# The SDK must not resend: a second terminate could lower the size again.
_CLIENT = Config(connect_timeout=5, read_timeout=20, retries={"total_max_attempts": 1})

# EC2's service model takes tens of megabytes, so it is loaded once for all pools.
_MODELS = create_loader()
_making_client = threading.Lock()


class Api:
    def __init__(self, region: str | None, endpoint: str | None) -> None:
        self._endpoint = endpoint
        self._configured_region = region
        self.region = region or ""
        """Known for certain after the first call."""
        self._session: boto3.Session | None = None
        self._clients: dict[str, BaseClient] = {}

    async def call(self, service: str, request: Callable[[Any], _T], region: str = "") -> _T:
        """Run `request` with the service's client. `region` is for one that has few endpoints."""
        try:
            # Two steps, so that a call cancelled during the credential lookup sends nothing.
            client = self._clients.get(service) or await blocking(self._connect, service, region)
            return await blocking(request, client)
        except (exceptions.ClientError, exceptions.BotoCoreError) as error:
            failure = driver_error(error)
            if failure.fault.kind is ErrorKind.AUTH:
                # Only a new session looks for credentials again.
                self._session, self._clients = None, {}
            raise failure from None

    async def all_of(
        self, key: str, service: str, operation: str, region: str = "", **arguments: object
    ) -> list[Any]:
        """The items under `key` on every page."""

        def read(client: Any) -> list[Any]:
            pages = client.get_paginator(operation).paginate(**arguments)
            return [item for page in pages for item in page.get(key, ())]

        return await self.call(service, read, region)

    def close(self) -> None:
        for client in list(self._clients.values()):
            client.close()

    def _connect(self, service: Any, region: str) -> BaseClient:
        session = self._session
        if session is None:
            core = Session()
            session = boto3.Session(botocore_session=core, region_name=self._configured_region)
            core.register_component("data_loader", _MODELS)
            session.get_credentials()  # this may wait for the network, so it holds no lock
            self._session = session
        url = endpoint_of(service, self._endpoint)
        with _making_client:
            client: BaseClient = session.client(
                service, region_name=region or None, endpoint_url=url, config=_CLIENT
            )
        self._clients[service] = client
        if not region:
            self.region = client.meta.region_name
        return client


def endpoint_of(service: str, endpoint: str | None) -> str | None:
    """AWS's own endpoints are named for their one API. Any other, such as a proxy, serves all."""
    for_one_api = "autoscaling" in (urlsplit(endpoint or "").hostname or "")
    return None if for_one_api and service != "autoscaling" else endpoint
