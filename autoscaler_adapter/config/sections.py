"""The keys of the file, section by section."""

import re
from ipaddress import ip_address
from typing import Annotated, Self

from pydantic import ConfigDict, Field, ValidationInfo, field_validator, model_validator

from autoscaler_adapter.config.fields import (
    Address,
    ConfigPath,
    Duration,
    LabelKey,
    Name,
    Settings,
    split_address,
)
from autoscaler_adapter.config.join import JoinConfig
from autoscaler_adapter.config.node import NodeConfig
from autoscaler_adapter.config.secrets import URI_PASSWORD
from autoscaler_adapter.core.model.limits import MAX_POOL_SIZE, MAX_POOLS
from autoscaler_adapter.core.model.spec import Options, PoolSpec, Timeouts
from autoscaler_adapter.telemetry import register_secret

_URI_OPTION_SECRET = re.compile(r"(?:password=|token:)([^&,]+)", re.IGNORECASE)
_DATABASE = re.compile(r"[\w-]{1,63}", re.ASCII)

Period = Annotated[Duration, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Size = Annotated[int, Field(ge=0, le=MAX_POOL_SIZE)]


class MongoConfig(Settings):
    uri: str = Field(repr=False)
    database: str = "autoscaler"

    @field_validator("uri")
    @classmethod
    def _register_password(cls, uri: str) -> str:
        if match := URI_PASSWORD.search(uri):
            register_secret(match["password"])
        for secret in _URI_OPTION_SECRET.findall(uri):
            register_secret(secret)
        if not uri.startswith(("mongodb://", "mongodb+srv://")):
            raise ValueError("not a MongoDB URI; start it with mongodb:// or mongodb+srv://")
        return uri

    @field_validator("database")
    @classmethod
    def _valid_database(cls, name: str) -> str:
        if not _DATABASE.fullmatch(name):
            raise ValueError("not a database name; use up to 63 letters, digits, '-' and '_'")
        return name


class TlsConfig(Settings):
    cert: ConfigPath
    key: ConfigPath
    client_ca: ConfigPath = Field(alias="clientCA")
    allowed_clients: tuple[Annotated[str, Field(min_length=1)], ...] = Field(min_length=1)


class GrpcConfig(Settings):
    address: Address = "127.0.0.1:8086"
    insecure: bool = False
    tls: TlsConfig | None = None

    @model_validator(mode="after")
    def _guarded(self) -> Self:
        if not (self.tls or self.insecure or self.on_loopback):
            raise ValueError(
                "off loopback and without TLS, anyone who reaches this address could delete "
                "machines; set tls, or accept that with insecure: true"
            )
        return self

    @property
    def on_loopback(self) -> bool:
        host, _ = split_address(self.address)
        try:
            return ip_address(host).is_loopback
        except ValueError:
            return host.lower() == "localhost"


class HttpConfig(Settings):
    address: Address = "127.0.0.1:8087"


class ReconcileConfig(Settings):
    interval: Period = 10.0
    lost_after: Duration = 30.0
    lease_duration: Period = 15.0


class KubernetesConfig(Settings):
    kubeconfig: ConfigPath | None = None
    in_cluster: bool = False

    @model_validator(mode="after")
    def _one_way_in(self) -> Self:
        if self.in_cluster == (self.kubeconfig is not None):
            raise ValueError("needs one way to the cluster; set kubeconfig or inCluster: true")
        return self


class OptionsConfig(Settings):
    scale_down_utilization_threshold: Share | None = None
    scale_down_gpu_utilization_threshold: Share | None = None
    scale_down_unneeded_time: Duration | None = None
    scale_down_unready_time: Duration | None = None
    max_node_provision_time: Period | None = None
    zero_or_max_node_scaling: bool | None = None
    ignore_daemon_sets_utilization: bool | None = None


class TimeoutsConfig(Settings):
    create: Period = Timeouts().create
    join: Period = Timeouts().join
    delete: Period = Timeouts().delete


class DriverSection(Settings):
    """Only the type: the other keys belong to the driver's own model."""

    model_config = ConfigDict(extra="ignore")

    type: str


class PoolSection(Settings):
    name: Name
    min: Size = 0
    max: Size
    paused: bool = False
    node: NodeConfig = Field(default_factory=NodeConfig)
    price_per_hour: Annotated[float, Field(ge=0)] | None = None
    options: OptionsConfig | None = None
    timeouts: TimeoutsConfig = Field(default_factory=TimeoutsConfig)
    join: JoinConfig | None = None
    driver: DriverSection

    @field_validator("max")
    @classmethod
    def _not_below_min(cls, maximum: int, info: ValidationInfo) -> int:
        if maximum < info.data.get("min", 0):
            raise ValueError("less than min; raise max, or lower min")
        return maximum

    def spec(self, gpu_label: str, lost_after: float) -> PoolSpec:
        overrides = {key: value for key, value in self.options or () if value is not None}
        return PoolSpec(
            name=self.name,
            min=self.min,
            max=self.max,
            paused=self.paused,
            lost_after=lost_after,
            node=self.node.spec(),
            learn=self.node.learn,
            gpu_label=gpu_label,
            price_per_hour=self.price_per_hour,
            options=Options(**overrides) if overrides else None,
            timeouts=Timeouts(**dict(self.timeouts)),
            join=self.join.spec() if self.join else None,
        )


class Sections(Settings):
    cluster: Name
    mongo: MongoConfig | None = None
    data_dir: ConfigPath | None = None
    grpc: GrpcConfig = Field(default_factory=GrpcConfig)
    http: HttpConfig = Field(default_factory=HttpConfig)
    reconcile: ReconcileConfig = Field(default_factory=ReconcileConfig)
    kubernetes: KubernetesConfig | None = None
    gpu_label: LabelKey = "nvidia.com/gpu.product"
    defaults: None = None  # the loader has merged it into the pools; here so that hints name it
    pools: tuple[PoolSection, ...] = Field(max_length=MAX_POOLS)
