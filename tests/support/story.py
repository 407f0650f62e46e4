"""One pool taken through the core's decisions, with a clock that the test moves."""

from dataclasses import replace
from functools import partial

from autoscaler_adapter.core.model.errors import ErrorKind, Fault
from autoscaler_adapter.core.model.health import conditions, converged
from autoscaler_adapter.core.model.history import decide
from autoscaler_adapter.core.model.listing import GroupListing, Listed, Listing, State
from autoscaler_adapter.core.model.machine import Phase, instance_id
from autoscaler_adapter.core.model.pool import Pool
from autoscaler_adapter.core.model.spec import PoolSpec
from autoscaler_adapter.core.requests import replies, scaling
from autoscaler_adapter.core.requests.identity import NodeRef
from autoscaler_adapter.core.sync.observe import listing_failed, observe
from autoscaler_adapter.core.sync.plan import Progress, call_begun, call_ended, due_calls
from autoscaler_adapter.core.sync.review import announce, review


def listed(name, state=State.RUNNING, **fields):
    return Listed(name, state, **{"provider_id": f"id://{name}", **fields})


class Story:
    def __init__(self, *existing, min=0, max=10, **group):  # noqa: A002 - the config's words
        """Start from a first listing of `existing`. Other keywords make it a group's listing."""
        self.spec = PoolSpec("pool", min, max)
        self.pool = Pool("pool")
        self.progress = Progress()
        self.now = 1000.0
        self.elsewhere = {}
        self.group = group
        self.lists(*existing)

    def after(self, seconds):
        self.now += seconds
        return self

    def configure(self, **changes):
        self.spec = replace(self.spec, **changes)

    def apply(self, *decisions):
        self.now += 0.01
        verdict = decide(self.pool, decisions, "test", self.now)
        if verdict.refusal:
            raise verdict.refusal
        self.pool = verdict.pool
        return verdict.steps

    def reconcile(self, *decisions):
        again = partial(review, spec=self.spec, busy=self.progress.busy)
        return self.apply(*decisions, again, partial(announce, spec=self.spec))

    # The autoscaler

    def increase(self, delta):
        steps = self.apply(partial(scaling.increase, spec=self.spec, delta=delta))
        return [machine.name for machine in steps[0].change.put]

    def decrease(self, delta):
        self.apply(partial(scaling.decrease, spec=self.spec, delta=delta))

    def delete(self, *ids, reason=""):
        nodes = [i if isinstance(i, NodeRef) else NodeRef(i, i, reason) for i in ids]
        return self.apply(partial(scaling.delete_nodes, spec=self.spec, nodes=nodes))

    # The backend

    def listing(self, *machines, **group):
        self.now += 0.01
        machines = [listed(m) if isinstance(m, str) else m for m in machines]
        self.group |= group
        return Listing(
            self.now, machines, GroupListing(members=machines, **self.group) if self.group else None
        )

    def lists(self, *machines, **group):
        return self.observe(self.listing(*machines, **group))

    def observe(self, listing):
        decision = partial(observe, spec=self.spec, listing=listing, owner=self.elsewhere.get)
        steps = self.reconcile(decision)
        self.progress = self.progress.listed(listing, self.pool, self.now)
        return steps

    def listing_fails(self, kind=ErrorKind.AUTH):
        self.progress = self.progress.not_listed(self.now, 10)
        return self.reconcile(partial(listing_failed, fault=Fault(kind, "no listing")))

    def due(self):
        return due_calls(self.pool, self.spec, self.progress, self.now, slots=10)

    def begin(self):
        calls = self.due()
        self.progress = self.progress.begun(calls)
        for call in calls:
            self.reconcile(partial(call_begun, spec=self.spec, call=call))
        return calls

    def end(self, call, kind=None, wait=0.0):
        fault = Fault(kind, "it broke") if kind else None
        self.reconcile(partial(call_ended, spec=self.spec, call=call, fault=fault))
        self.progress = self.progress.ended(call, self.now, failed=bool(kind), wait=wait)

    def call(self, kind=None, wait=0.0):
        """Make every call that is due, each ending in `kind`, and return them."""
        calls = self.begin()
        for call in calls:
            self.end(call, kind, wait)
        return calls

    def crash(self):
        self.progress = Progress()

    # What it comes to

    def machine(self, name):
        machines = self.pool.machines
        return machines.by_name.get(name) or machines.by_backend_name[name]

    def id_of(self, name):
        return instance_id("pool", self.machine(name))

    def names(self, phase: Phase):
        return sorted(m.node_name for m in self.pool.machines if m.phase is phase)

    @property
    def count(self):
        return self.pool.desired_count

    @property
    def instances(self):
        return {i: (phase, error) for i, phase, error in replies.instances(self.pool, self.spec)}

    @property
    def conditions(self):
        return {c.type: c.message for c in conditions(self.pool, self.spec, self.now)}

    @property
    def converged(self):
        return converged(self.pool, self.spec, self.now)
