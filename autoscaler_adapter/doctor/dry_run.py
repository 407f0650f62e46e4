"""What `serve` would do with a listing: its own decisions, applied in memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from autoscaler_adapter.core.model.history import decide
from autoscaler_adapter.core.model.limits import MAX_RECORDS
from autoscaler_adapter.core.model.listing import Listing
from autoscaler_adapter.core.model.pool import Decision, Pool
from autoscaler_adapter.core.model.spec import PoolSpec
from autoscaler_adapter.core.sync.observe import Owner, observe
from autoscaler_adapter.core.sync.plan import Call, Progress, Verb, due_calls
from autoscaler_adapter.core.sync.review import review
from autoscaler_adapter.util.text import counted, some


@dataclass(frozen=True, slots=True)
class DryRun:
    pool: Pool  # with the listing taken in
    steps: tuple[str, ...]


def dry_run(pool: Pool, spec: PoolSpec, listing: Listing, owner: Owner, now: float) -> DryRun:
    decisions: list[Decision] = [
        partial(observe, spec=spec, listing=listing, owner=owner, limit=2 * MAX_RECORDS),
        partial(review, spec=spec, busy=()),
    ]
    verdict = decide(pool, decisions, "doctor", now)
    progress = Progress().listed(listing, verdict.pool, now)
    calls = due_calls(verdict.pool, spec, progress, now, MAX_RECORDS)
    records = [f"record: {step.entry.detail}" for step in verdict.steps if step.entry.detail]
    return DryRun(verdict.pool, (*records, *_described(calls)))


def _described(calls: Sequence[Call]) -> Iterator[str]:
    for verb in (Verb.CREATE, Verb.DELETE):
        if names := sorted(call.name for call in calls if call.verb is verb):
            yield f"{verb} {counted(len(names))}: {some(names)}"
    for call in calls:
        if call.verb is Verb.REMOVE:
            names = sorted(member.name for member in call.members)
            yield f"remove {counted(len(names), 'member')} from the group: {some(names)}"
        elif call.write:
            yield f"resize the group from {call.write.size_before} to {call.write.size}"
