import hashlib

from hypothesis import given
from hypothesis import strategies as st

from autoscaler_adapter.core.model.index import MachineIndex
from autoscaler_adapter.core.model.machine import Machine, Phase

EMPTY = "v1:" + hashlib.sha256(b'{"count":0,"machines":[]}').hexdigest()


def index_of(**phases):
    return MachineIndex().changed([Machine(name, Phase(p), 0, 0) for name, p in phases.items()])


def test_checksums_have_their_published_values():
    checksums = index_of(b="running", a="requested", c="deleting").checksums
    assert checksums.desired_count == 2
    assert (
        checksums.ds_checksum
        == "v1:b37b5cd4750cb30165b1cfc3d153b8c271e2d1af902ce2f519d5d26a99310c6c"
    )
    assert (
        checksums.cs_checksum
        == "v1:d58c8ae4e5a7e166ce8b716c7cc2fa65befdd11f0c95ec3b3cc8a461e2818f66"
    )
    assert checksums.digest == "v1:bb5d09f2f739361d7cdbaa4e469880bac491598db5f1b9412b7772fbfd3bf362"
    assert index_of().checksums.ds_checksum == index_of().checksums.cs_checksum == EMPTY


@given(st.dictionaries(st.sampled_from("abcdef"), st.sampled_from(Phase)))
def test_the_two_are_equal_exactly_when_every_machine_runs(phases):
    checksums = index_of(**phases).checksums
    assert (checksums.ds_checksum == checksums.cs_checksum) == (
        set(phases.values()) <= {Phase.RUNNING}
    )


def test_the_digest_sees_what_the_checksums_do_not():
    creating, failed = index_of(a="creating").checksums, index_of(a="failed").checksums
    assert (creating.ds_checksum, creating.cs_checksum) == (failed.ds_checksum, failed.cs_checksum)
    assert creating.digest != failed.digest


names = st.sampled_from("abcdef")
machines = st.builds(
    lambda name, phase, id_: Machine(name, phase, 0, 0, provider_id=id_ and name + id_),
    names,
    st.sampled_from(Phase),
    st.sampled_from(["", "1", "2"]),
)


@given(st.lists(st.tuples(st.lists(machines, unique_by=lambda m: m.name), st.lists(names))))
def test_an_index_built_in_steps_equals_one_built_at_once(steps):
    stepped = MachineIndex()
    for put, drop in steps:
        stepped = stepped.changed(put, drop)
    whole = MachineIndex().changed(list(stepped))
    assert stepped.checksums == whole.checksums
    assert stepped.by_provider_id == whole.by_provider_id
    assert set(stepped.unsettled) == set(whole.unsettled)
