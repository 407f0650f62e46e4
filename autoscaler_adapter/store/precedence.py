"""How a caller on another replica gets its turn at a pool that the leader writes without a pause.

It is only a hint. One that is lost or ignored, as by an older release, costs time and nothing else.
"""

import asyncio
import secrets
import time
from contextlib import suppress

from pymongo import WriteConcern

from autoscaler_adapter.core.model.errors import UnavailableError
from autoscaler_adapter.store.database import Database
from autoscaler_adapter.store.errors import within

# Time to load a pool and commit it. A caller that needs longer asks again.
_PAUSE = 0.3


class Precedence:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._paused_until: dict[str, float] = {}

    async def ask(self, pool: str) -> None:
        requests = self._database.precedence.with_options(write_concern=WriteConcern(1))
        request = {"pool": pool, "nonce": secrets.token_hex(8)}  # so that each one is a change
        with suppress(UnavailableError), within(_PAUSE):
            await requests.replace_one({"_id": self._database.cluster}, request, upsert=True)

    def asked(self, pool: str) -> None:
        """The change stream has brought a request."""
        self._paused_until[pool] = time.monotonic() + _PAUSE

    async def wait(self, pool: str) -> None:
        while paused_until := self._paused_until.pop(pool, None):
            await asyncio.sleep(paused_until - time.monotonic())
