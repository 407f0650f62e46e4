"""The controller that corrects each pool's template from its Nodes."""

import asyncio
import time
from collections import defaultdict
from functools import partial

from autoscaler_adapter.core.nodes.learning import learn
from autoscaler_adapter.core.nodes.node import Node
from autoscaler_adapter.reconcile.controller import Controller, Round


class LearningController(Controller):
    async def reconcile(self, context: Round) -> None:
        by_id: dict[str, list[Node]] = defaultdict(list)
        for node in context.index.nodes:
            by_id[node.provider_id].append(node)
        for name, spec in context.specs.items():
            await asyncio.sleep(0)
            pool = context.store.pool(name)
            nodes = [n for held in pool.machines.by_provider_id for n in by_id.get(held, ())]
            decision = partial(learn, spec=spec, nodes=nodes)
            if nodes and decision(pool, time.time()):
                await context.write(name, decision)
