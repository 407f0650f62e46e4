"""What the kubelet asks. Neither answer depends on MongoDB, since reads go on without it."""

from http import HTTPStatus

from autoscaler_adapter.http.server import Reply

_OK = Reply(HTTPStatus.OK, b"ok\n")


class Probes:
    def __init__(self) -> None:
        self._readiness = Reply(HTTPStatus.SERVICE_UNAVAILABLE, b"waiting for MongoDB\n")

    def mark_serving(self) -> None:
        self._readiness = _OK

    def mark_stopping(self) -> None:
        self._readiness = Reply(HTTPStatus.SERVICE_UNAVAILABLE, b"stopping\n")

    async def healthz(self) -> Reply:
        """That it answers at all shows that the loop which serves the autoscaler is turning."""
        return _OK

    async def readyz(self) -> Reply:
        return self._readiness
