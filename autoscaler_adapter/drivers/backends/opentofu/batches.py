"""One batch of changes at a time; those that arrive meanwhile make up the next."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from autoscaler_adapter.drivers import DriverError, ErrorKind, Fault
from autoscaler_adapter.drivers.backends.opentofu.plans import Changes, UserData

Report = Callable[[str, Fault | None], None]

# The calls of one pass of the reconciler begin a few turns of the event loop apart.
_GATHER_FOR = 0.05


@dataclass(slots=True)
class _Batch:
    changes: dict[str, bool] = field(default_factory=dict)
    user_data: dict[str, str] = field(default_factory=dict, repr=False)
    callers: dict[str, asyncio.Future[Exception | None]] = field(default_factory=dict)
    task: asyncio.Task[None] = field(init=False)

    def report(self, name: str, fault: Fault | None) -> None:
        if (caller := self.callers.get(name)) and not caller.done():
            caller.set_result(DriverError(fault.kind, fault.message) if fault else None)


class Batches:
    def __init__(
        self,
        carry_out: Callable[[Changes, UserData, Report], Awaitable[None]],
        progress: Callable[[], str],
    ) -> None:
        self._carry_out, self._progress = carry_out, progress
        self._turn = asyncio.Lock()
        self._next: _Batch | None = None
        self._unfinished: set[asyncio.Task[None]] = set()

    async def submit(self, name: str, *, wanted: bool, user_data: str = "") -> None:
        """A cancelled caller stops its batch only if no other caller waits for it."""
        if (batch := self._next) is None:
            batch = self._next = _Batch()
            batch.task = asyncio.create_task(self._run(batch))
            self._unfinished.add(batch.task)
            batch.task.add_done_callback(self._unfinished.discard)
        if name in batch.changes:
            raise DriverError(ErrorKind.BUSY, f"another change to {name} is waiting")
        batch.changes[name], batch.user_data[name] = wanted, user_data
        outcome = batch.callers[name] = asyncio.get_running_loop().create_future()
        try:
            if error := await outcome:
                raise error
        except asyncio.CancelledError as cancelled:
            if self._next is batch:
                cancelled.add_note("it was waiting for the apply before it")
            if progress := self._progress():
                cancelled.add_note(f"the last output: {progress}")
            del batch.callers[name], batch.changes[name]
            if all(caller.done() for caller in batch.callers.values()):
                await self._stop(batch)
            raise

    async def drain(self) -> None:
        if self._unfinished:
            await asyncio.wait(self._unfinished)

    async def _stop(self, batch: _Batch) -> None:
        if self._next is batch:
            self._next = None
        if not batch.task.cancelling():  # a second one would cut the grace period short
            batch.task.cancel()
        await asyncio.wait([batch.task])

    async def _run(self, batch: _Batch) -> None:
        failure: Exception = DriverError(ErrorKind.TRANSIENT, "the apply was interrupted")
        try:
            async with self._turn:
                await asyncio.sleep(_GATHER_FOR)
                self._next = None
                await self._carry_out(dict(batch.changes), batch.user_data, batch.report)
        except Exception as error:
            failure = error
        finally:
            for caller in batch.callers.values():
                if not caller.done():
                    caller.set_result(failure)
