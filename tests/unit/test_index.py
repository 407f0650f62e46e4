"""The subsets that a pool's index keeps by difference, against a scan of its machines."""

from hypothesis import given
from hypothesis import strategies as st

from autoscaler_adapter.core.model.index import MachineIndex
from autoscaler_adapter.core.model.machine import Machine, Phase
from autoscaler_adapter.core.model.spec import Timeouts

names = st.sampled_from("abcd")
times = st.sampled_from([0.0, 10.0, 20.0])
machines = st.builds(
    Machine,
    names,
    st.sampled_from(Phase),
    times,
    times,
    created_at=st.none() | times,
    deleted_at=st.none() | times,
    missing_since=st.none() | times,
    odd_state=st.sampled_from(["", "stopped"]),
)
changes = st.tuples(st.lists(machines, unique_by=lambda m: m.name), st.lists(names, max_size=2))


@given(st.lists(changes, max_size=6))
def test_each_subset_holds_what_a_scan_finds(steps):
    index = MachineIndex()
    for put, drop in steps:
        index = index.changed(put, drop)
        assert set(index.troubled) == {m for m in index if m.troubled}
        assert set(index.to_create) == {m for m in index if m.needs_create}
        assert set(index.to_delete) == {m for m in index if m.needs_delete}


@given(st.lists(changes, max_size=6), st.sampled_from([(5, 5), (5, 15), (15, 5)]))
def test_it_never_rules_out_a_machine_that_is_overdue(steps, limits):
    index, timeouts = MachineIndex(), Timeouts(create=limits[0], delete=limits[1])
    for put, drop in steps:
        index = index.changed(put, drop)
        waiting = [m for m in index if m.phase is not Phase.RUNNING or m.created_at is None]
        for now in range(0, 40, 5):
            overdue = any(now >= machine.deadline(timeouts) for machine in waiting)
            if overdue or timeouts.create == timeouts.delete:
                assert index.may_be_overdue(timeouts, now) == overdue
