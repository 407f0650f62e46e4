"""What the autoscaler and the operator may do while a successor is wanted beside an old machine."""

from dataclasses import replace
from functools import partial

import pytest

from autoscaler_adapter.core.model.change import ChangeBuilder
from autoscaler_adapter.core.model.errors import RefusedError
from autoscaler_adapter.core.model.replacement import Replacement, Step, Trigger
from autoscaler_adapter.core.requests import operator, replies
from tests.support.story import Story


def surge(story, old="a"):
    """Begin to replace a machine, and return its successor's name."""

    def begin(pool, now):
        builder = ChangeBuilder(pool, now)
        [successor] = builder.request(1)
        name = story.machine(old).name
        active = (Replacement(name, Trigger.REQUESTED, Step.LAUNCHING, now, now, successor),)
        builder.update(replacing=replace(pool.status.replacing, active=active))
        return builder.change("replace")

    return story.apply(begin)[0].change.put[0].name


def told(story):
    return replies.reported_bounds(story.pool, story.spec)


def scale(story, size):
    return story.apply(partial(operator.scale, spec=story.spec, size=size))


def test_the_autoscaler_keeps_its_room_to_grow_and_no_more():
    story = Story("a", "b", min=2, max=3)
    surge(story)
    assert (story.count, told(story)) == (3, (3, 4))
    story.increase(1)
    with pytest.raises(RefusedError, match=r"3 machines plus a surge of 1, .* its max of 3"):
        story.increase(1)


def test_a_surge_that_fills_a_group_is_named_as_the_cause():
    story = Story("a", "b", max=3, size=2)
    story.lists("a", "b", max_size=3)
    surge(story)
    assert told(story) == (1, 3)
    with pytest.raises(RefusedError, match=r"own maximum of 3.*until the replacement has ended"):
        story.increase(1)


@pytest.mark.parametrize("which", ["old", "successor"])
def test_at_min_either_of_the_pair_may_be_deleted_but_not_both_and_no_other(which):
    story = Story("a", "b", min=2, max=2)
    pair = {"old": "a", "successor": surge(story)}
    story.call()
    story.lists("b", *pair.values())
    with pytest.raises(RefusedError, match="1 machine plus a surge of 1, below its min of 2"):
        story.delete("id://b")
    with pytest.raises(RefusedError, match="left with 1 machine, below its min of 2"):
        story.delete(*map(story.id_of, pair.values()))
    story.delete(story.id_of(pair[which]))
    assert (story.count, told(story)) == (2, (2, 2))
    assert story.pool.status.raise_to_min.failures == 0


def test_a_decrease_cancels_the_successor_last_and_the_size_stays_lower():
    story = Story("a", min=1)
    story.increase(1)
    successor = surge(story)
    story.decrease(-1)
    assert story.pool.machines.wanted(successor)
    story.decrease(-1)
    story.reconcile()
    assert (story.count, story.pool.status.raise_to_min.failures) == (1, 0)


def test_scale_sets_the_size_that_remains_and_leaves_the_successor_alone():
    story = Story("a", "b", max=4)
    successor = surge(story)
    assert not scale(story, 2)
    scale(story, 4)
    assert story.count == 5
    scale(story, 2)
    assert story.count == 3
    assert story.pool.machines.wanted(successor)
    with pytest.raises(RefusedError, match="lists 2 machines"):
        scale(story, 1)
