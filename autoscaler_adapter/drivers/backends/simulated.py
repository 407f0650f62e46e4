"""Machines that are only rows in a file, for trying things out."""

import sqlite3
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import TypeVar

from pydantic import Field

from autoscaler_adapter.drivers import (
    DriverError,
    Duration,
    ErrorKind,
    Listed,
    MachineDriver,
    Settings,
    State,
    blocking,
)

_T = TypeVar("_T")


class SimulatedSettings(Settings):
    boot_time: Duration = 2
    capacity: int | None = Field(default=None, ge=0)


class SimulatedDriver(MachineDriver[SimulatedSettings]):
    settings_model = SimulatedSettings

    async def list_machines(self) -> Sequence[Listed]:
        rows = await self._transact(lambda db: db.execute("SELECT * FROM machines").fetchall())
        now, scope = time.time(), f"simulated://{self.context.cluster}/{self.context.pool}/"
        return [
            Listed(name, State.RUNNING if up_at <= now else State.CREATING, scope + name)
            for name, up_at in rows
        ]

    async def create(self, name: str) -> None:
        capacity, up_at = self.settings.capacity, time.time() + self.settings.boot_time

        def insert(db: sqlite3.Connection) -> None:
            new = db.execute("INSERT OR IGNORE INTO machines VALUES (?, ?)", (name, up_at)).rowcount
            if new and capacity is not None and _count(db) > capacity:
                raise DriverError(ErrorKind.CAPACITY, f"the simulated capacity is {capacity}")

        await self._transact(insert)

    async def delete(self, name: str, provider_id: str) -> None:
        await self._transact(lambda db: db.execute("DELETE FROM machines WHERE name = ?", (name,)))

    async def _transact(self, work: Callable[[sqlite3.Connection], _T]) -> _T:
        """SQLite, since replicas and commands that share a dataDir use the file at once."""
        folder = self.context.data_dir / "simulated" / self.context.cluster

        def run() -> _T:
            folder.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(folder / f"{self.context.pool}.db", timeout=30)) as db, db:
                db.execute("PRAGMA synchronous = OFF")
                db.execute(
                    "CREATE TABLE IF NOT EXISTS machines (name TEXT PRIMARY KEY, up_at REAL)"
                )
                return work(db)

        return await blocking(run)


def _count(db: sqlite3.Connection) -> int:
    return int(db.execute("SELECT count(*) FROM machines").fetchone()[0])


DRIVER = SimulatedDriver
