"""The controller that records which machines have no Node."""

import asyncio
import math
import time
from functools import partial

from autoscaler_adapter.core.nodes.registration import record_registration
from autoscaler_adapter.reconcile.controller import Controller, Round


class RegistrationController(Controller):
    async def reconcile(self, context: Round) -> None:
        for name, spec in context.specs.items():
            await asyncio.sleep(0)
            record = partial(record_registration, spec=spec)
            if record(context.store.pool(name), time.time(), index=context.index):
                await context.nodes.probe()  # a frozen API server must not pass for missing Nodes
                if context.nodes.current:
                    await context.write(name, partial(record, index=context.index))
        joins = (spec.timeouts.join for spec in context.specs.values())
        self.due_at = time.monotonic() + min(joins, default=math.inf) / 2
