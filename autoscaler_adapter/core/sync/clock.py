"""Time on two clocks, and what to do with stored times after the wall clock has stepped back."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from autoscaler_adapter.core.model.change import ChangeBuilder
from autoscaler_adapter.core.model.limits import MACHINES_PER_WRITE
from autoscaler_adapter.core.model.machine import Machine
from autoscaler_adapter.core.model.pool import Change, Pool, PoolStatus
from autoscaler_adapter.util.backoff import Retry

_STEP = 1.0
_SKEW = 60.0  # by which replicas' clocks may differ without a write
_MACHINE_TIMES = "since recorded_at created_at deleted_at missing_since inherited_at"

_T = TypeVar("_T", bound=Any)


class Instant(NamedTuple):
    wall: float  # for what is stored, since other replicas and later processes read it
    monotonic: float  # for intervals, backoffs and the age of a listing

    def stepped_since(self, earlier: "Instant") -> bool:
        return abs((self.wall - earlier.wall) - (self.monotonic - earlier.monotonic)) > _STEP

    def monotonic_at(self, wall: float) -> float:
        return self.monotonic + wall - self.wall


def pull_back(pool: Pool, now: float, *, everything: bool) -> Change | None:
    """Restart the waits that began in the future, or each would last as long as the step."""
    if pool.corruption:
        return None
    builder, what = ChangeBuilder(pool, now), "its times lay in the future"
    machines = pool.machines if everything else pool.machines.unsettled
    for machine in islice(_pulled_back(machines, now), MACHINES_PER_WRITE):
        builder.put(machine, what)
    builder.status = _status_pulled_back(pool.status, now)
    if builder.status != pool.status:
        builder.note(what)
    return builder.change("clock")


def _pulled_back(machines: Iterable[Machine], now: float) -> Iterator[Machine]:
    for machine in machines:
        pulled = _capped(machine, _MACHINE_TIMES, now)
        if (sighting := _capped(machine.sighting, "at", now)) is not machine.sighting:
            pulled = replace(pulled, sighting=sighting)
        if pulled is not machine:
            yield pulled


def _status_pulled_back(status: PoolStatus, now: float) -> PoolStatus:
    group, replacing = _capped(status.group, "surge_since", now), status.replacing
    active = tuple(_capped(r, "begun_at since", now) for r in replacing.active)
    return replace(
        _capped(status, "list_failing_since", now),
        raise_to_min=_retry_pulled_back(status.raise_to_min, now),
        replacing=replace(replacing, active=active, retry=_retry_pulled_back(replacing.retry, now)),
        leaving=_capped(status.leaving, "since", now),
        group=group and replace(group, pending=_capped(group.pending, "at tried_at", now)),
    )


def _retry_pulled_back(retry: Retry, now: float) -> Retry:
    ahead = retry.failed_at - now
    return Retry(retry.failures, now, retry.not_before - ahead) if ahead > _SKEW else retry


def _capped(value: _T, times: str, now: float) -> _T:
    ahead = [name for name in times.split() if (getattr(value, name, None) or now) > now + _SKEW]
    capped: _T = replace(value, **dict.fromkeys(ahead, now)) if ahead else value
    return capped
