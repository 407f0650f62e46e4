"""Schedules and replacement settings that are valid, and still unlikely to be what was meant."""

from collections.abc import Iterator

from autoscaler_adapter.config.problems import ConfigWarning
from autoscaler_adapter.config.schedules import windows_of
from autoscaler_adapter.core.model.spec import PoolSpec
from autoscaler_adapter.util.duration import format_duration

_FIXED_OFFSETS = {"EST": "America/New_York", "MST": "America/Denver"}
_SHORT_LIFE = 3600.0


def schedule_warnings(spec: PoolSpec) -> Iterator[ConfigWarning]:
    """Their keys start at the pool."""
    for keys, window in windows_of(spec):
        _, _, day, _, weekday = window.cron.split()
        if not (day.startswith("*") or weekday.startswith("*")):
            cause = "starts on the days that match either the day of month or the day of week"
            hint = "make one of them *; a month's first Saturday is `* * sat#1`"
            yield (*keys, "cron"), cause, hint
        if zone := _FIXED_OFFSETS.get(str(window.time_zone)):
            yield (*keys, "timeZone"), "has no daylight saving time", f"did you mean {zone}?"
    for index, schedule in enumerate(spec.schedules):
        if schedule.min <= spec.min:
            cause = "has no effect, since a schedule only raises the pool's own min"
            hint = "give the pool the lowest min, and schedule the higher ones"
            yield ("schedules", index, "min"), cause, hint
    if policy := spec.replace:
        if policy.windows and not (policy.outdated or policy.max_age):
            cause = "have no effect, since repairs and the `replace` command do not wait for one"
            yield ("replace", "windows"), cause, "set outdated or maxAge"
        if policy.max_age and policy.max_age < _SHORT_LIFE:
            cause = f"every machine is replaced after {format_duration(policy.max_age)}"
            yield ("replace", "maxAge"), cause, "m is minutes, and a month is 30d"
