"""Deadlines for MongoDB's calls, and its errors in our terms."""

from collections.abc import Iterator
from contextlib import contextmanager

import pymongo
from pymongo.errors import BulkWriteError, OperationFailure, PyMongoError

from autoscaler_adapter.core.model.errors import UnavailableError
from autoscaler_adapter.telemetry import redact
from autoscaler_adapter.util.text import clip

# The codes of errors that pass by themselves.
_PASSING = {
    *(6, 7, 89, 9001),  # the network between members
    *(64, 91, 94, 134, 189, 11600, 11602),  # elections, restarts and lagging members
    *(24, 50, 112, 246, 251, 262, 11601),  # conflicts, time limits and aborted transactions
    *(43, 175, 237, 280, 286),  # lost cursors and change streams
}
_UNAUTHORIZED, _WRITE_CONFLICT = 13, 112
_HINTS = {
    _UNAUTHORIZED: "give the user in mongo.uri the role readWrite on mongo.database",
    18: "correct the user, the password or authSource in mongo.uri",
    14031: "free or add disk space for MongoDB",
}


class MongoFailingError(UnavailableError):
    """MongoDB answered with an error that lasts until someone fixes its cause."""

    def __init__(self, cause: str, hint: str = "", code: int | None = None) -> None:
        super().__init__(cause, hint)
        # This says nothing of other users: an operator's may be read-only on purpose.
        self.unauthorized = code == _UNAUTHORIZED


class ConflictError(UnavailableError):
    """Another transaction is writing the same document."""


@contextmanager
def within(seconds: float) -> Iterator[None]:
    """Bound the MongoDB calls in the block, and raise their failure as an `UnavailableError`."""
    if seconds <= 0:  # which PyMongo would take for no limit
        raise UnavailableError("MongoDB did not answer in time")
    try:
        with pymongo.timeout(seconds):
            yield
    except PyMongoError as error:
        raise _lasting(error) or _unavailable(error) from error


def _lasting(error: PyMongoError) -> MongoFailingError | None:
    if not isinstance(error, OperationFailure) or error.timeout:
        return None
    reply = error.details or {}
    if isinstance(error, BulkWriteError):
        reply = [*reply["writeErrors"], *reply["writeConcernErrors"]][0]
    code = reply.get("code", error.code)
    if code in _PASSING or error.has_error_label("TransientTransactionError"):
        return None
    said = clip(redact(str(reply.get("errmsg", error))), 300)
    name = f"{reply['codeName']}, " if "codeName" in reply else ""
    hint = _HINTS.get(code, "fix the cause at MongoDB, whose log may say more")
    return MongoFailingError(f"MongoDB refuses requests: {said} ({name}code {code})", hint, code)


def _unavailable(error: PyMongoError) -> UnavailableError:
    # PyMongo appends its settings and its whole view of the replica set.
    said = redact(str(error)).split(" (configured timeouts")[0].split(", Timeout:")[0]
    conflict = isinstance(error, OperationFailure) and error.code == _WRITE_CONFLICT
    kind = ConflictError if conflict else UnavailableError
    return kind(f"MongoDB is unavailable ({clip(said, 300)})", "check that it runs, and mongo.uri")
