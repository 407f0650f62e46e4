"""The collection `history`."""

from autoscaler_adapter.core.model.history import Entry, Outcome, Touched
from autoscaler_adapter.store.schema.codec import INT, TEXT, TIME, Field, Record, one_of, tuple_of
from autoscaler_adapter.store.schema.pool import CHECKSUMS

_OUTCOME = one_of(Outcome, applied=Outcome.APPLIED, refused=Outcome.REFUSED, noted=Outcome.NOTED)
_TOUCHED = Record(
    Touched,
    name=Field("name", TEXT),
    phase=Field("phase", TEXT),
    provider_id=Field("providerID", TEXT, ""),
    backend_name=Field("backendName", TEXT, ""),
)
ENTRY = Record(
    Entry,
    at=Field("at", TIME),
    pool=Field("pool", TEXT),
    actor=Field("actor", TEXT),
    action=Field("action", TEXT),
    outcome=Field("outcome", _OUTCOME),
    detail=Field("detail", TEXT),
    before=Field("before", CHECKSUMS),
    after=Field("after", CHECKSUMS),
    machines=Field("machines", tuple_of(_TOUCHED), ()),
    repeats=Field("repeats", INT, 1),
)
