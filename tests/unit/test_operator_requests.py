"""What an operator can ask for."""

from functools import partial

import pytest

from autoscaler_adapter.core.model.errors import RefusedError
from autoscaler_adapter.core.model.listing import State
from autoscaler_adapter.core.model.machine import Phase
from autoscaler_adapter.core.requests import operator
from tests.support.story import Story, listed


def do(story, operation, **arguments):
    return story.apply(partial(operation, spec=story.spec, **arguments))


def test_scale_reaches_the_size_by_adding_and_cancelling():
    story = Story("a")
    for size in (5, 2, 2, 1):
        do(story, operator.scale, size=size)
        assert (story.count, story.names(Phase.RUNNING)) == (size, ["a"])


@pytest.mark.parametrize(("size", "hint"), [(0, "`remove`"), (2, "lower min"), (11, "raise max")])
def test_scale_refuses_what_it_cannot_reach_exactly(size, hint):
    story = Story("a", min=3)
    with pytest.raises(RefusedError, match=hint):
        do(story, operator.scale, size=size)


def test_remove_takes_any_name_needs_force_for_a_running_machine_and_may_go_below_min():
    story = Story("a", "b", "c", size=3, min=4)
    pending = story.id_of(story.names(Phase.REQUESTED)[0])
    do(story, operator.remove, names=[pending], force=False)
    names = ["a", "id://b", story.machine("c").name, pending]
    for some_names, force, why in ((names, False, "kubectl drain"), (["a", "x"], True, "'x'")):
        with pytest.raises(RefusedError, match=why):
            do(story, operator.remove, names=some_names, force=force)
    do(story, operator.remove, names=names, force=True)
    assert story.count == 0
    story.lists(size=0)
    assert not do(story, operator.remove, names=names, force=False)


def test_a_machine_that_was_adopted_may_hold_pods_whatever_its_state():
    story = Story(listed("a", State.FAILED))
    with pytest.raises(RefusedError, match="kubectl drain"):
        do(story, operator.remove, names=["a"], force=False)


def test_resume_cannot_end_a_pause_in_the_config():
    story = Story()
    story.configure(paused=True)
    with pytest.raises(RefusedError, match="paused in the config"):
        do(story, operator.set_paused, paused=False)
