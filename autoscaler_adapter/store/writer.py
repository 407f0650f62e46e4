"""The one write path: a queue for each pool, and the loop that commits what is waiting.

Transactions on one document conflict, so racing them is many times slower than taking turns.
Motor's `with_transaction` is not used: it lets errors of the commit escape, even where the
transaction applied.
"""

import asyncio
import random
import secrets
import time
from collections import deque
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

from autoscaler_adapter.core.model.errors import UnavailableError
from autoscaler_adapter.core.model.history import Entry, Outcome, Verdict, decide
from autoscaler_adapter.core.model.limits import MACHINES_PER_WRITE
from autoscaler_adapter.core.model.pool import Decision
from autoscaler_adapter.store import history
from autoscaler_adapter.store.cache import Cache
from autoscaler_adapter.store.commit import Commit, StaleError, write
from autoscaler_adapter.store.database import Database, Session
from autoscaler_adapter.store.lease import Lease, LeaseLostError
from autoscaler_adapter.store.tasks import Tasks
from autoscaler_adapter.telemetry import log
from autoscaler_adapter.util.backoff import Backoff

_BACKOFF = Backoff(first=0.004, longest=0.2)
_LOOK_FOR_ORPHANS_AFTER = 6  # failures, about a quarter of a second
_STAMPS_KEPT = 16


@dataclass(eq=False)
class Request:
    decisions: Sequence[Decision]
    actor: str
    deadline: float
    fence: Lease | None
    answer: asyncio.Future[Verdict] = field(default_factory=asyncio.Future)
    trouble: UnavailableError | None = None  # why its attempts have failed


@dataclass(frozen=True, slots=True)
class _Attempt:
    commit: Commit
    verdicts: dict[Request, Verdict]
    fence: Lease | None


class Writer:
    def __init__(self, database: Database, cache: Cache, tasks: Tasks) -> None:
        self._database = database
        self._cache = cache
        self._tasks = tasks
        self._queues: dict[str, deque[Request]] = {}

    async def write(self, pool: str, request: Request) -> Verdict:
        if pool not in self._queues:
            self._queues[pool] = deque()
            self._tasks.start(self._drain(pool))
        self._queues[pool].append(request)
        try:
            # A caller that leaves cancels only its answer, never a transaction.
            async with asyncio.timeout(request.deadline - time.monotonic()):
                verdict = await request.answer
        except TimeoutError:
            trouble = request.trouble or UnavailableError("MongoDB did not answer in time")
            hints = filter(None, (trouble.hint, "the change was applied wholly or not at all"))
            raise type(trouble)(trouble.cause, "; ".join(hints)) from None
        if verdict.refusal:
            raise verdict.refusal
        return verdict

    async def _drain(self, pool: str) -> None:
        queue = self._queues[pool]
        try:
            while queue:
                await self._commit_waiting(pool, queue)
        finally:
            del self._queues[pool]

    async def _commit_waiting(self, pool: str, queue: deque[Request]) -> None:
        """Try until one commit is known to have taken place, or nobody waits for it any more."""
        in_doubt: dict[str, _Attempt] = {}
        failures, stale = 0, False
        while _drop_answered(queue):
            deadline = max(request.deadline for request in queue)
            try:
                async with self._cache.locks[pool]:
                    if stale:
                        await self._cache.load(pool, deadline)
                    attempt = await self._attempt(pool, queue, deadline, in_doubt)
            except StaleError:
                stale = True
            except LeaseLostError:
                continue
            except UnavailableError as error:
                failures, stale = failures + 1, True
                for request in queue:
                    # The last attempt often just runs out of time, which explains nothing.
                    request.trouble = self._database.failure or error
                if failures >= _LOOK_FOR_ORPHANS_AFTER:
                    await self._database.end_orphans()
                await asyncio.sleep(_BACKOFF.delay(failures) * random.uniform(0.5, 1))
            except Exception as error:
                for request in queue:
                    _fail(request, error)
            else:
                _answer(attempt)
                return

    async def _attempt(
        self, pool: str, queue: deque[Request], deadline: float, in_doubt: dict[str, _Attempt]
    ) -> _Attempt:
        attempt = await self._plan(pool, queue, settle_doubt=bool(in_doubt))
        commit = attempt.commit
        # The reconciler looks again at every change, so its "nothing to do" needs no check.
        if not in_doubt and not commit.steps and all(r.fence for r in attempt.verdicts):
            return attempt
        turn = attempt.fence.turn() if attempt.fence else nullcontext()
        async with turn, self._database.transaction(deadline) as session:
            earlier = await self._send(attempt, in_doubt, session)
        if earlier:
            await self._cache.load(pool, deadline)
            return in_doubt[earlier]
        if commit.erases:
            self._cache.publish(pool, None, None)
        elif commit.moves:
            self._cache.publish(pool, commit.pool, (commit.pool.revision, commit.id))
        return attempt

    async def _send(
        self, attempt: _Attempt, in_doubt: dict[str, _Attempt], session: Session
    ) -> str | None:
        """Write `attempt`, or return the id of an earlier one that turns out to have committed."""
        commit = attempt.commit
        # In the same snapshot as the write below, which an earlier attempt conflicts with.
        if in_doubt and (earlier := await history.committed(self._database, session, [*in_doubt])):
            return earlier
        await write(self._database, session, commit)
        if attempt.fence:
            await attempt.fence.fence(session)
        if commit.moves and commit.steps:
            in_doubt[commit.id] = attempt
        return None

    async def _plan(self, name: str, queue: deque[Request], *, settle_doubt: bool) -> _Attempt:
        base = pool = self._cache.get(name)
        verdicts: dict[Request, Verdict] = {}
        fence, touched = None, 0
        for request in list(queue):
            if touched >= MACHINES_PER_WRITE:
                break
            if request.answer.done():
                continue
            try:
                if request.fence:
                    request.fence.require()
                verdict = decide(pool, request.decisions, request.actor, time.time())
            except Exception as error:
                _fail(request, error)
                continue
            verdicts[request], pool = verdict, verdict.pool
            fence = request.fence or fence
            touched += sum(len(step.entry.machines) for step in verdict.steps)
            if len(verdicts) % 8 == 0:
                await asyncio.sleep(0)  # let reads through
        steps = [step for verdict in verdicts.values() for step in verdict.steps]
        commit_id = secrets.token_hex(12)
        # A new revision also makes an earlier attempt fail, if it is still on its way.
        if any(step.change.has_effect for step in steps) or (settle_doubt and not base.corruption):
            stamps = (commit_id, *pool.stamps)[:_STAMPS_KEPT]
            pool = replace(pool, revision=base.revision + 1, stamps=stamps)
        return _Attempt(
            Commit(commit_id, self._cache.heads.get(name), pool, steps), verdicts, fence
        )


def _drop_answered(queue: deque[Request]) -> bool:
    waiting = [request for request in queue if not request.answer.done()]
    queue.clear()
    queue.extend(waiting)
    return bool(queue)


def _fail(request: Request, error: Exception) -> None:
    if not request.answer.done():
        request.answer.set_exception(error)


def _answer(attempt: _Attempt) -> None:
    for request, verdict in attempt.verdicts.items():
        if not request.answer.done():
            request.answer.set_result(verdict)
    for step in attempt.commit.steps:
        _log(step.entry)


def _log(entry: Entry) -> None:
    notable = entry.outcome is Outcome.REFUSED or entry.action == "condition"
    (log.warning if notable else log.info)(
        entry.action,
        pool=entry.pool,
        detail=entry.detail,
        desired=entry.after.desired_count,
        actor=entry.actor,
    )
