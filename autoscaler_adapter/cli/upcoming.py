"""What `check` shows of schedules and replacement windows: when each is next open."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from datetime import datetime
from itertools import islice

from autoscaler_adapter.config.schedules import windows_of
from autoscaler_adapter.core.model.schedule import Window
from autoscaler_adapter.core.model.spec import PoolSpec
from autoscaler_adapter.util.text import some

_PERIODS = 3


def upcoming_json(specs: Collection[PoolSpec], now: float) -> list[dict[str, object]]:
    return [
        {
            "pool": spec.name,
            "key": f"{'.'.join(map(str, keys[:-1]))}[{keys[-1]}]",
            "open": window.is_open(now),
            "periods": [
                {"start": start.isoformat(), "end": end.isoformat()}
                for start, end in _periods(window, now)
            ],
        }
        for spec in specs
        for keys, window in windows_of(spec)
    ]


def upcoming_lines(specs: Collection[PoolSpec], now: float) -> Iterator[str]:
    """What pools share is shown once."""
    pools: dict[tuple[str, Window], dict[str, None]] = defaultdict(dict)
    for spec in specs:
        for schedule in spec.schedules:
            pools[f"the schedule for min {schedule.min},", schedule.window][spec.name] = None
        for window in spec.replace.windows if spec.replace else ():
            pools["the replacement window,", window][spec.name] = None
    for (what, window), names in pools.items():
        state = "is open now, and next" if window.is_open(now) else "is next open"
        yield f"{some([*names])}: {what} {window}, {state}:"
        for start, end in _periods(window, now):
            yield f"  {start:%a %Y-%m-%d %H:%M %Z} to {end:%a %Y-%m-%d %H:%M %Z}"


def _periods(window: Window, now: float) -> Iterator[tuple[datetime, datetime]]:
    zone = window.time_zone
    for start in islice(window.starts(now), _PERIODS):
        end = start + window.duration
        yield datetime.fromtimestamp(start, zone), datetime.fromtimestamp(end, zone)
