"""The driver API. These names are the package's whole public Python API."""

from autoscaler_adapter.config import ConfigPath, Duration, Settings
from autoscaler_adapter.core.model.errors import ErrorKind, Fault
from autoscaler_adapter.core.model.listing import GroupListing, Listed, State
from autoscaler_adapter.drivers.contract import DriverError, GroupDriver, MachineDriver, PoolContext
from autoscaler_adapter.drivers.threads import blocking

__all__ = [
    "ConfigPath",
    "DriverError",
    "Duration",
    "ErrorKind",
    "Fault",
    "GroupDriver",
    "GroupListing",
    "Listed",
    "MachineDriver",
    "PoolContext",
    "Settings",
    "State",
    "blocking",
]
