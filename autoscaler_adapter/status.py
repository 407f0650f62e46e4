"""The status model that the CLI, `doctor` and the metrics share. It only reads."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from autoscaler_adapter.config import Config
from autoscaler_adapter.core.model.conditions import Condition
from autoscaler_adapter.core.model.errors import UnavailableError
from autoscaler_adapter.core.model.health import conditions, converged
from autoscaler_adapter.core.model.machine import Machine, Phase
from autoscaler_adapter.core.model.pool import Pool
from autoscaler_adapter.core.model.replica import Replica, cluster_conditions, last_refresh_at
from autoscaler_adapter.core.model.spec import PoolSpec
from autoscaler_adapter.store import Store


@dataclass(frozen=True, slots=True)
class PoolSummary:
    pool: Pool
    spec: PoolSpec | None  # None for a pool that is out of the config, as are `min` and `max`
    min: int | None
    max: int | None
    phases: Mapping[Phase, int]  # the number of machines in every phase
    longest_wait: float  # in seconds, among the machines that are not running
    converged: bool
    conditions: Sequence[Condition]

    @classmethod
    def of(cls, pool: Pool, spec: PoolSpec | None, now: float) -> Self:
        """It looks at no settled machine, so a large pool costs no more than a small one."""
        waiting = [m for m in pool.machines.unsettled if m.phase is not Phase.RUNNING]
        counts = Counter(machine.phase for machine in waiting)
        counts[Phase.RUNNING] = len(pool.machines) - len(waiting)
        lowest, highest = pool.bounds(spec) if spec else (None, None)
        return cls(
            pool=pool,
            spec=spec,
            min=lowest,
            max=highest,
            phases={phase: counts[phase] for phase in Phase},
            longest_wait=max([0.0, *(now - machine.since for machine in waiting)]),
            converged=converged(pool, spec, now),
            conditions=conditions(pool, spec, now),
        )

    def machines(self) -> list[Machine]:
        return sorted(self.pool.machines, key=lambda machine: (machine.recorded_at, machine.name))


@dataclass(frozen=True, slots=True)
class ClusterSummary:
    name: str
    now: float
    leader: str | None
    replicas: Sequence[Replica]  # the live ones
    last_refresh_at: float | None
    conditions: Sequence[Condition]
    pools: Sequence[PoolSummary]


def pool_names(config: Config, store: Store) -> list[str]:
    """The configured pools in the file's order, then those that are only stored."""
    return [*config.specs, *sorted(store.pools.keys() - config.specs.keys())]


async def read_cluster(config: Config, store: Store, only: str | None = None) -> ClusterSummary:
    """With every pool, or with the one that `only` names."""
    replicas, leader, now = await store.replicas(), await store.leader(), time.time()
    names = pool_names(config, store) if only is None else [only]
    return ClusterSummary(
        name=config.cluster,
        now=now,
        leader=leader,
        replicas=[replica for replica in replicas if replica.alive_until > now],
        last_refresh_at=last_refresh_at(replicas),
        conditions=cluster_conditions(replicas, leader, now),
        pools=[PoolSummary.of(store.pool(name), config.specs.get(name), now) for name in names],
    )


async def watch_cluster(
    config: Config, store: Store, only: str | None
) -> AsyncIterator[ClusterSummary | UnavailableError]:
    """Read it once a second, through outages too."""
    while True:
        try:
            await store.refresh()
            yield await read_cluster(config, store, only)
        except UnavailableError as error:
            yield error
        await asyncio.sleep(1)
