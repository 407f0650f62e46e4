"""The config file. A driver's keys stay opaque here, and each driver owns their model."""

from autoscaler_adapter.config.fields import ConfigPath, Duration, Opaque, Settings, split_address
from autoscaler_adapter.config.loader import Config, DriverConfig, PoolConfig, load
from autoscaler_adapter.config.node import NodeConfig
from autoscaler_adapter.config.problems import ConfigError
from autoscaler_adapter.config.sections import (
    GrpcConfig,
    HttpConfig,
    KubernetesConfig,
    MongoConfig,
    ReconcileConfig,
    TlsConfig,
)

__all__ = [
    "Config",
    "ConfigError",
    "ConfigPath",
    "DriverConfig",
    "Duration",
    "GrpcConfig",
    "HttpConfig",
    "KubernetesConfig",
    "MongoConfig",
    "NodeConfig",
    "Opaque",
    "PoolConfig",
    "ReconcileConfig",
    "Settings",
    "TlsConfig",
    "load",
    "split_address",
]
