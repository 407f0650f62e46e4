"""The 15 calls. Each returns its reply serialised, so that a read can hand out stored bytes."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from google.protobuf.any_pb2 import Any as AnyMessage

from autoscaler_adapter._pb import externalgrpc_pb2 as pb
from autoscaler_adapter.core.model.errors import AdapterError, Code, RefusedError
from autoscaler_adapter.core.model.limits import MAX_RECORDS
from autoscaler_adapter.core.model.pool import Change
from autoscaler_adapter.core.requests import identity, pricing, scaling
from autoscaler_adapter.rpc import wire
from autoscaler_adapter.rpc.access import Access, Context
from autoscaler_adapter.rpc.reply_cache import ReplyCache
from autoscaler_adapter.store import Store

_Request = Callable[..., Change | None]
_EMPTY = b""
_NO_GROUP = pb.NodeGroupForNodeResponse(nodeGroup=pb.NodeGroup()).SerializeToString()
_LONGEST_WAIT = 4.5  # the autoscaler's own deadline is 5 s


class Provider:
    def __init__(
        self, replies: ReplyCache, store: Store, access: Access, refreshed: Callable[[], None]
    ) -> None:
        self._caller = access.caller
        self._replies = replies
        self._store = store
        self._refreshed = refreshed
        self._sightings: dict[str, asyncio.Task[None]] = {}

    async def Refresh(self, request: pb.RefreshRequest, context: Context) -> bytes:
        await self._store.refresh(_time_left(context))
        self._refreshed()
        return _EMPTY

    async def Cleanup(self, request: pb.CleanupRequest, context: Context) -> bytes:
        """One autoscaler is leaving, and another may take over."""
        return _EMPTY

    async def NodeGroups(self, request: pb.NodeGroupsRequest, context: Context) -> bytes:
        return pb.NodeGroupsResponse(nodeGroups=self._replies.groups()).SerializeToString()

    async def NodeGroupForNode(
        self, request: pb.NodeGroupForNodeRequest, context: Context
    ) -> bytes:
        node = request.node
        provider_id = node.providerID
        found = identity.locate(self._replies.pools().values(), provider_id, node.name)
        if found is None:
            return _NO_GROUP
        pool, machine = found
        if machine.sighting or not provider_id or provider_id != machine.provider_id:
            ref = wire.node_ref(node)
            if (
                not pool.corruption
                and identity.sighting_after(machine, ref, time.time()) != machine.sighting
            ):
                self._record_sighting(pool.name, ref, self._caller(context))
        return self._replies.get(pool.name).group_reply

    async def NodeGroupTargetSize(
        self, request: pb.NodeGroupTargetSizeRequest, context: Context
    ) -> bytes:
        return self._replies.get(request.id).size_reply

    async def NodeGroupNodes(self, request: pb.NodeGroupNodesRequest, context: Context) -> bytes:
        return self._replies.get(request.id).nodes_reply

    async def NodeGroupIncreaseSize(
        self, request: pb.NodeGroupIncreaseSizeRequest, context: Context
    ) -> bytes:
        return await self._write(request.id, context, scaling.increase, delta=request.delta)

    async def NodeGroupDecreaseTargetSize(
        self, request: pb.NodeGroupDecreaseTargetSizeRequest, context: Context
    ) -> bytes:
        return await self._write(request.id, context, scaling.decrease, delta=request.delta)

    async def NodeGroupDeleteNodes(
        self, request: pb.NodeGroupDeleteNodesRequest, context: Context
    ) -> bytes:
        if len(request.nodes) > MAX_RECORDS:
            message = f"a pool has at most {MAX_RECORDS} machines"
            raise RefusedError(Code.INVALID_ARGUMENT, message, "name each node once")
        chosen = [wire.node_ref(node) for node in request.nodes]
        return await self._write(request.id, context, scaling.delete_nodes, nodes=chosen)

    async def NodeGroupTemplateNodeInfo(
        self, request: pb.NodeGroupTemplateNodeInfoRequest, context: Context
    ) -> bytes:
        return wire.template_reply(self._replies.spec(request.id)).SerializeToString()

    async def NodeGroupGetOptions(
        self, request: pb.NodeGroupAutoscalingOptionsRequest, context: Context
    ) -> bytes:
        overrides = self._replies.spec(request.id).options
        if overrides is None:
            return _EMPTY
        return wire.options_reply(overrides, request.defaults).SerializeToString()

    async def GPULabel(self, request: pb.GPULabelRequest, context: Context) -> bytes:
        return pb.GPULabelResponse(label=self._replies.config.gpu_label).SerializeToString()

    async def GetAvailableGPUTypes(
        self, request: pb.GetAvailableGPUTypesRequest, context: Context
    ) -> bytes:
        types = (spec.template.gpu_type for spec in self._replies.config.specs.values())
        known = {gpu_type: AnyMessage() for gpu_type in types if gpu_type}
        return pb.GetAvailableGPUTypesResponse(gpuTypes=known).SerializeToString()

    async def PricingNodePrice(
        self, request: pb.PricingNodePriceRequest, context: Context
    ) -> bytes:
        node = wire.node_ref(request.node)
        found = identity.locate(self._replies.pools().values(), node.provider_id, node.name)
        pool = (
            found[0].name if found else pricing.template_pool(node.name, self._replies.config.specs)
        )
        if pool is None:
            raise RefusedError(
                Code.NOT_FOUND, f"node {str(node)!r} is in no pool, so it has no price"
            )
        price = pricing.node_price(self._replies.spec(pool), wire.hours(request))
        return pb.PricingNodePriceResponse(price=price).SerializeToString()

    async def PricingPodPrice(self, request: pb.PricingPodPriceRequest, context: Context) -> bytes:
        price = pricing.pod_price(*wire.pod_requests(request), wire.hours(request))
        return pb.PricingPodPriceResponse(price=price).SerializeToString()

    async def _write(self, pool: str, context: Context, request: _Request, **asked: Any) -> bytes:
        decision = partial(request, spec=self._replies.spec(pool), **asked)
        actor, timeout = self._caller(context), _time_left(context)
        await self._store.write(pool, decision, actor=actor, timeout=timeout)
        return _EMPTY

    def _record_sighting(self, pool: str, node: identity.NodeRef, actor: str) -> None:
        """In the background, since a read waits for nothing. A later delete queues behind it."""

        async def record() -> None:
            try:
                with suppress(AdapterError):  # the next loop's call tries again
                    await self._store.write(
                        pool, partial(identity.record_sighting, node=node), actor=actor
                    )
            finally:
                del self._sightings[node.name]

        if node.name not in self._sightings:
            self._sightings[node.name] = asyncio.create_task(record())


def _time_left(context: Context) -> float:
    """Short of the caller's deadline, so that it hears why and does not just time out."""
    remaining: float | None = context.time_remaining()
    return _LONGEST_WAIT if remaining is None else min(0.85 * remaining, _LONGEST_WAIT)
