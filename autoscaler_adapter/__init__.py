"""An external cloud provider for the Kubernetes cluster-autoscaler.

The public Python API is what `autoscaler_adapter.drivers` exports. The rest is internal.
"""

import os

# Both are read when their library is imported, so they are set before anything else loads.
# gRPC's fork handlers can deadlock a process that starts subprocesses.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
# Motor sizes its thread pool by CPU count, but our threads only wait for the network.
os.environ.setdefault("MOTOR_MAX_WORKERS", "64")
