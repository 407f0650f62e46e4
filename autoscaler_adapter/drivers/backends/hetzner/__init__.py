"""Hetzner Cloud servers. A pool is the servers that carry its labels."""

from collections.abc import Sequence

from pydantic import Field, PositiveInt, field_validator

from autoscaler_adapter.drivers import (
    CreateRequest,
    DriverError,
    ErrorKind,
    Listed,
    MachineDriver,
    PoolContext,
    Settings,
    State,
    Url,
    register_secret,
)
from autoscaler_adapter.drivers.backends.hetzner.project import ApiError, Server, shared_project

_CLUSTER_LABEL = "autoscaler-adapter/cluster"
_POOL_LABEL = "autoscaler-adapter/pool"
_MAX_USER_DATA_BYTES = 32 * 1024
_STATES = {
    "initializing": State.CREATING,
    "starting": State.CREATING,
    "running": State.RUNNING,
    "migrating": State.RUNNING,
    "rebuilding": State.STOPPED,
    "stopping": State.STOPPED,
    "off": State.STOPPED,
    "deleting": State.DELETING,
}


class HetznerSettings(Settings):
    token: str = Field(repr=False)
    server_type: str = Field(min_length=1)
    image: str = Field(min_length=1)
    location: str = Field(min_length=1)
    user_data: str = Field(default="", repr=False)
    ssh_keys: list[str] = Field(default_factory=list)
    networks: list[PositiveInt] = Field(default_factory=list)
    firewalls: list[PositiveInt] = Field(default_factory=list)
    endpoint: Url = "https://api.hetzner.cloud/v1"

    @field_validator("token")
    @classmethod
    def _fits_in_a_header(cls, token: str) -> str:
        token = token.strip()
        if not (token and token.isascii() and token.isprintable()):
            raise ValueError("not an API token; make one under Security in the Hetzner Console")
        return token

    @field_validator("user_data")
    @classmethod
    def _fits_in_a_server(cls, user_data: str) -> str:
        if len(user_data.encode()) > _MAX_USER_DATA_BYTES:
            raise ValueError("Hetzner takes at most 32 KiB; move the rest into the image")
        return user_data


class Hetzner(MachineDriver[HetznerSettings]):
    settings_model = HetznerSettings
    list_timeout = 600.0  # includes the wait for the shared listing, which grows with its pages

    def __init__(self, settings: HetznerSettings, context: PoolContext) -> None:
        super().__init__(settings, context)
        register_secret(settings.token)
        register_secret(settings.user_data)
        self._labels = {_CLUSTER_LABEL: context.cluster, _POOL_LABEL: context.pool}
        selector = f"{_CLUSTER_LABEL}={context.cluster}"
        self._project = shared_project(settings.endpoint, settings.token, selector)

    async def list_machines(self) -> Sequence[Listed]:
        return [_listed(server) for server in await self._project.servers() if self._owns(server)]

    async def create_from(self, request: CreateRequest) -> None:
        try:
            await self._project.request("POST", "/servers", json=self._create_body(request))
        except ApiError as error:
            # An earlier attempt may have taken the name, or the last of the quota or capacity.
            taken = error.code == "uniqueness_error"
            if not taken and error.fault.kind not in (ErrorKind.CAPACITY, ErrorKind.QUOTA):
                raise
            server = await self._project.server_named(request.name)
            if server and self._owns(server):
                return
            if taken and not server:
                message = f"Hetzner says that {request.name} exists, but does not show it yet"
                raise DriverError(ErrorKind.TRANSIENT, message) from None
            raise

    async def delete(self, name: str, provider_id: str) -> None:
        server = await self._project.server_named(name)
        if not server or not self._owns(server) or provider_id not in ("", _provider_id(server)):
            return
        try:
            await self._project.request("DELETE", f"/servers/{server.id}")
        except ApiError as error:
            if error.code != "not_found":
                raise

    def _owns(self, server: Server) -> bool:
        return self._labels.items() <= server.labels.items()

    def _create_body(self, request: CreateRequest) -> dict[str, object]:
        settings = self.settings
        body = {
            "name": request.name,
            "labels": self._labels,
            "server_type": settings.server_type,
            "image": settings.image,
            "location": settings.location,
            "user_data": settings.user_data,
            "ssh_keys": [int(key) if key.isdecimal() else key for key in settings.ssh_keys],
            "networks": settings.networks,
            "firewalls": [{"firewall": firewall} for firewall in settings.firewalls],
        }
        return {key: value for key, value in body.items() if value}


def _listed(server: Server) -> Listed:
    state = _STATES.get(server.status, State.UNKNOWN)
    return Listed(server.name, state, _provider_id(server), backend_state=server.status)


def _provider_id(server: Server) -> str:
    return f"hcloud://{server.id}"


DRIVER = Hetzner
