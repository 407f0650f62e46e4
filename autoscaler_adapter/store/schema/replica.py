"""The collection `replicas`: each replica's heartbeat."""

from pydantic_core import core_schema

from autoscaler_adapter.core.model.conditions import Condition, ConditionType
from autoscaler_adapter.core.model.replica import Replica, RunningCall
from autoscaler_adapter.store.schema.codec import (
    BOOL,
    PAIR,
    TEXT,
    TIME,
    Codec,
    Field,
    Record,
    tuple_of,
)

_TYPE = Codec(core_schema.no_info_after_validator_function(ConditionType, TEXT.schema), str)
_PARTS = Record(
    Condition,
    type=Field("type", _TYPE),
    cause=Field("cause", TEXT, formerly="message"),
    hint=Field("hint", TEXT, ""),
)
# Older releases read and write only `message`, which holds both the cause and the hint.
_CONDITION = Codec(_PARTS.schema, lambda c: _PARTS.document(c) | {"message": c.message})
_CALL = Record(
    RunningCall,
    pool=Field("pool", TEXT),
    verb=Field("verb", TEXT),
    machine=Field("machine", TEXT, ""),
    started_at=Field("startedAt", TIME),
)

REPLICA = Record(
    Replica,
    name=Field("name", TEXT),
    started_at=Field("startedAt", TIME),
    alive_until=Field("aliveUntil", TIME),
    last_refresh_at=Field("lastRefreshAt", TIME, None),
    certificates_end_at=Field("certificatesEndAt", TIME, None),
    conditions=Field("conditions", tuple_of(_CONDITION), ()),
    running=Field("running", BOOL, False),
    expiring_certificate=Field("expiringCertificate", TEXT, ""),
    calls=Field("calls", tuple_of(_CALL), ()),
    fingerprints=Field("fingerprints", tuple_of(PAIR), ()),
    configured_at=Field("configuredAt", TIME, None),
)
