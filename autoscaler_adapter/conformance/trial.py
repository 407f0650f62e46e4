"""A pool run by the real decisions and the real driver, with no store and no backoff."""

import asyncio
import json
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from autoscaler_adapter.config import load
from autoscaler_adapter.conformance.rig import Rig
from autoscaler_adapter.core.model.health import conditions, converged
from autoscaler_adapter.core.model.history import decide
from autoscaler_adapter.core.model.machine import Machine, Phase, instance_id
from autoscaler_adapter.core.model.pool import Decision, Pool
from autoscaler_adapter.core.requests import scaling
from autoscaler_adapter.core.requests.identity import NodeRef
from autoscaler_adapter.core.sync.observe import listing_failed, observe
from autoscaler_adapter.core.sync.plan import Call, Progress, call_begun, call_ended, due_calls
from autoscaler_adapter.drivers import DriverError
from autoscaler_adapter.drivers.registry import settings_model
from autoscaler_adapter.drivers.runner import DriverRunner

_PATIENCE = 60.0


class Trial:
    def __init__(self, rig: Rig, folder: Path) -> None:
        pool = {"name": "pool", "max": 1000, "node": {"cpu": 1, "memory": "1Gi"}}
        config = {
            "cluster": "test",
            "dataDir": "data",
            "reconcile": {"lostAfter": "500ms"},
            "pools": [{**pool, "driver": dict(rig.driver)}],
        }
        path = folder / "conformance.yaml"
        path.write_text(json.dumps(config))
        self._config = load(path, driver_model=settings_model)
        self._spec = self._config.specs["pool"]
        self._rig = rig
        self._loop = asyncio.Runner()
        self._backend = DriverRunner(self._config, "pool")
        self._progress = Progress()
        self.pool = Pool("pool")

    def close(self) -> None:
        self._loop.run(self._backend.aclose())
        self._loop.close()

    def restart(self) -> None:
        self._loop.run(self._backend.aclose())
        self._backend, self._progress = DriverRunner(self._config, "pool"), Progress()

    def increase(self, delta: int) -> None:
        self._apply(partial(scaling.increase, spec=self._spec, delta=delta))

    def cancel(self) -> None:
        if unlisted := scaling.cancellable(self.pool):
            self._apply(partial(scaling.decrease, spec=self._spec, delta=-len(unlisted)))

    def delete(self, *machines: Machine) -> None:
        nodes = [NodeRef(instance_id("pool", machine)) for machine in machines]
        self._apply(partial(scaling.delete_nodes, spec=self._spec, nodes=nodes))

    def machines(self, phase: Phase) -> list[Machine]:
        return [machine for machine in self.pool.machines if machine.phase is phase]

    def conditions(self) -> dict[str, str]:
        return {c.type: c.message for c in conditions(self.pool, self._spec, time.time())}

    def until(self, reached: Callable[[], object], *, calls: bool = True) -> None:
        deadline = time.monotonic() + _PATIENCE
        while not reached():
            if time.monotonic() > deadline:
                raise AssertionError(f"stuck with {self.conditions()}, {list(self.pool.machines)}")
            self._rig.advance()
            self.observe()
            if calls:
                self.make_calls()
            time.sleep(0.01)

    def settle(self) -> None:
        self.observe()
        self.until(lambda: converged(self.pool, self._spec, time.time()))

    def observe(self) -> None:
        try:
            listing = self._loop.run(self._backend.list())
        except DriverError as error:
            self._apply(partial(listing_failed, fault=error.fault))
            self._progress = replace(self._progress, listing=None)
        else:
            self._apply(partial(observe, spec=self._spec, listing=listing, owner=lambda _: None))
            self._progress = replace(self._progress, listing=listing, listed_at=time.time())

    def due(self) -> list[Call]:
        return due_calls(self.pool, self._spec, self._progress, time.time(), slots=100)

    def make_calls(self, *, times: int = 1, store_outcomes: bool = True) -> None:
        calls = self.due()

        async def make(call: Call) -> None:
            self._apply(partial(call_begun, spec=self._spec, call=call))
            fault = None
            try:
                for _ in range(times):
                    await self._backend.send(call)
            except DriverError as error:
                fault = error.fault
            if store_outcomes:
                self._apply(partial(call_ended, spec=self._spec, call=call, fault=fault))

        async def make_all() -> None:
            await asyncio.gather(*map(make, calls))

        self._loop.run(make_all())

    def _apply(self, decision: Decision) -> None:
        verdict = decide(self.pool, [decision], "conformance", time.time())
        if verdict.refusal:
            raise verdict.refusal
        self.pool = verdict.pool
