"""A pool that is kept in memory, to run the reconcile sequence without MongoDB."""

from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace

from autoscaler_adapter.core.model.history import Step, Verdict, decide
from autoscaler_adapter.core.model.pool import Decision, Pool
from autoscaler_adapter.core.sync.observe import Owner


@dataclass
class MemoryStore:
    pool: Pool
    clock: Callable[[], float]
    owner: Owner = lambda _: None
    history: list[Step] = field(default_factory=list)

    def apply(self, *decisions: Decision) -> Verdict:
        verdict = decide(self.pool, decisions, "memory", self.clock())
        if verdict.refusal:
            raise verdict.refusal
        self.history += verdict.steps
        if any(step.change.has_effect for step in verdict.steps):
            self.pool = replace(verdict.pool, stamps=(str(len(self.history)), *self.pool.stamps))
        return verdict

    async def write(self, *decisions: Decision) -> Verdict:
        return self.apply(*decisions)

    def owners(self) -> AbstractAsyncContextManager[Owner]:
        return nullcontext(self.owner)

    def require_lease(self) -> None:
        """Nobody competes for a pool in memory."""


def advance(step: Coroutine[object, object, None], answer: object = None) -> None:
    """Run a step of the sequence with no event loop, until it ends or waits for a driver."""
    with suppress(StopIteration):
        step.send(answer)
