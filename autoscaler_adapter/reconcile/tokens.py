"""The controller that deletes bootstrap tokens."""

import asyncio
import math
import time
from collections.abc import Container
from functools import partial

from autoscaler_adapter.core.model.machine import Token
from autoscaler_adapter.core.nodes.tokens import has_tokens, record_deleted, tokens_to_delete
from autoscaler_adapter.kube.client import KubeError
from autoscaler_adapter.kube.tokens import Tokens
from autoscaler_adapter.reconcile.controller import Controller, Round
from autoscaler_adapter.util.backoff import BACKEND_CALL, NO_RETRY, Retry

_DELETES_PER_ROUND = 100  # for each pool, so that the other controllers wait only a moment
_IN_FLIGHT_WAIT = 1.0


class TokenController(Controller):
    def __init__(self, in_flight: Container[str]) -> None:
        self._in_flight = in_flight
        self._refused: dict[str, tuple[Retry, KubeError]] = {}  # by the token's ID

    async def reconcile(self, context: Round) -> None:
        self.due_at = math.inf
        spent: set[str] = set()
        for name in [name for name, pool in context.store.pools.items() if has_tokens(pool)]:
            tokens = list(tokens_to_delete(context.store.pool(name), context.index, time.time()))
            spent.update(token.id for token in tokens)
            due = [token for token in tokens if self._is_due(token)][:_DELETES_PER_ROUND]
            ids = {token.id for token in due if await self._delete(context, token)}
            record = partial(record_deleted, ids=ids, index=context.index)
            if record(context.store.pool(name), time.time()):
                await context.write(name, record)
            await asyncio.sleep(0)
        self._refused = {key: value for key, value in self._refused.items() if key in spent}
        refusals = self._refused.values()
        self.error = next((error for _, error in refusals), None)
        self.due_at = min([self.due_at, *(retry.not_before for retry, _ in refusals)])

    def _is_due(self, token: Token) -> bool:
        if token.id in self._in_flight:
            self.due_at = time.monotonic() + _IN_FLIGHT_WAIT
            return False
        refused = self._refused.get(token.id)
        return not refused or refused[0].not_before <= time.monotonic()

    async def _delete(self, context: Round, token: Token) -> bool:
        context.lease.require()
        retry, _ = self._refused.pop(token.id, (NO_RETRY, None))
        try:
            await Tokens(context.kube).delete(token)
        except KubeError as refusal:
            if refusal.stops_everything:
                raise
            # An expired token opens nothing. The right to delete it may have gone with `join`.
            if token.expires_at > time.time():
                self._refused[token.id] = (
                    retry.after_failure(BACKEND_CALL, time.monotonic()),
                    refusal,
                )
                return False
        return True
