"""Who is calling."""

from typing import Any

import grpc


def caller(context: grpc.aio.ServicerContext[Any, Any]) -> str:
    """The caller's name for history: its address, without the port that changes on each dial."""
    return "grpc:" + context.peer().partition(":")[2].rpartition(":")[0]
