"""What `--wait` makes of a pool, and when it gives up."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from autoscaler_adapter.cli import main
from autoscaler_adapter.cli.wait import Patience
from autoscaler_adapter.core.model.errors import ErrorKind, Fault
from autoscaler_adapter.core.model.machine import Machine, Phase
from autoscaler_adapter.core.model.pool import Change, Group, Pool, PoolStatus
from autoscaler_adapter.core.model.replacement import Replacement, ReplaceStatus, Step, Trigger
from autoscaler_adapter.core.model.spec import PoolSpec
from autoscaler_adapter.core.requests.progress import Progress, of_replacing, of_scaling
from autoscaler_adapter.status import PoolSummary

SPEC = PoolSpec("general", 1, 10)
NOW = 1000.0


def machine(name, phase=Phase.RUNNING, **fields):
    return replace(Machine(name, phase, NOW, NOW, listed=True, created_at=NOW), **fields)


def pool_of(*machines, active=(), failure="", **status):
    replacing = ReplaceStatus(tuple(active), failure=failure)
    status = PoolStatus(listed=True, replacing=replacing, **status)
    return Pool("general").apply(Change("test", "", machines, status=status))


def step(old, step, new="new", **fields):
    return Replacement(old, Trigger.REQUESTED, step, NOW, NOW, new, **fields)


OLD, NEW = machine("old", replace_requested=True), machine("new")


def replacing(pool):
    return of_replacing(pool, NOW, spec=SPEC, chosen=[OLD])


def test_a_replacement_is_done_only_once_the_old_machine_is_gone_and_the_new_one_is_ready():
    deleting = OLD.moved(Phase.DELETING, NOW)
    assert not replacing(pool_of(deleting, NEW, active=[step("old", Step.DELETING)])).complete
    assert not replacing(pool_of(NEW, active=[step("", Step.LAUNCHING)])).complete
    assert replacing(pool_of(NEW)).complete


def test_a_machine_that_has_taken_the_name_is_not_the_one_that_was_chosen():
    assert replacing(pool_of(machine("old", recorded_at=NOW + 1))).complete


def test_anothers_blocked_drain_counts_only_while_ours_waits_for_its_turn():
    others = machine("other"), machine("its-successor")
    blocked = step("other", Step.DRAINING, "its-successor", blocked="a pod stays")
    assert replacing(pool_of(OLD, *others, active=[blocked])).obstacle == "a pod stays"
    both = [blocked, step("old", Step.DRAINING, pods_left=2)]
    progress = replacing(pool_of(OLD, NEW, *others, active=both))
    assert progress == Progress(0, 1, "draining old (2 pods left)")


@pytest.mark.parametrize(
    ("pool", "cause"),
    [
        (pool_of(OLD, paused=True), "Paused: paused by an operator"),
        (pool_of(OLD, failure="the new machine did not join"), "did not join"),
        (pool_of(machine("old")), "the request for old was withdrawn"),
    ],
)
def test_what_waiting_will_not_mend_is_a_failure(pool, cause):
    assert cause in replacing(pool).failure


def test_scaling_counts_a_pair_as_one_and_leaves_its_successor_out():
    failed = machine("new", Phase.FAILED, error=Fault(ErrorKind.QUOTA, "no cores"))
    machines = OLD, failed, machine("asked", Phase.CREATING)
    pool = pool_of(*machines, active=[step("old", Step.LAUNCHING)])
    assert of_scaling(pool, NOW, spec=SPEC, size=2) == Progress(1, 2, "waiting for asked")
    assert "down to 2 machines" in of_scaling(pool, NOW, spec=SPEC, size=3).failure


def test_a_busy_backend_is_an_obstacle_only_once_the_time_is_up():
    pool = pool_of(machine("asked", Phase.REQUESTED, error=Fault(ErrorKind.BUSY, "later")))
    assert not of_scaling(pool, NOW, spec=SPEC, size=1).obstacle
    late = of_scaling(pool, NOW + SPEC.timeouts.create, spec=SPEC, size=1)
    assert late.obstacle == "asked: busy: later"


def patience(timeout=None):
    timing = SimpleNamespace(lease_duration=15, interval=10)
    config = SimpleNamespace(specs={"general": SPEC}, reconcile=timing)
    return Patience(config, "general", timeout, 0)


def test_an_obstacle_ends_the_wait_only_if_it_lasts():
    free, held, waiting = Progress(0, 1), Progress(0, 1, obstacle="no leader"), patience()
    seen = [(held, 0), (held, 29), (free, 30), (held, 100), (held, 129), (held, 130)]
    assert [waiting.why_give_up(*each) for each in seen] == [""] * 5 + ["no leader"]


def test_no_wait_is_unbounded():
    first, second = Progress(0, 2, "draining a"), Progress(1, 2, "draining b")
    waiting = patience()
    seen = [(first, 0), (second, 1400), (second, 2899)]
    assert not any(waiting.why_give_up(*each) for each in seen)
    assert waiting.why_give_up(second, 2900) == "nothing has moved for 25m: draining b"

    waiting = patience(timeout=7200)
    assert not any(waiting.why_give_up(first, at) for at in (0, 7199))
    assert "--timeout of 2h is over" in waiting.why_give_up(second, 7200)


@pytest.mark.parametrize(
    ("scheduled", "group", "expected"),
    [
        (1, None, (1, "config")),
        (4, None, (4, "schedule")),
        (4, Group(5, 5, 9), (5, "group")),
        (4, Group(3, 0, 3), (3, "group")),
    ],
)
def test_status_gives_the_source_of_the_minimum(scheduled, group, expected):
    summary = PoolSummary.of(pool_of(scheduled_min=scheduled, group=group), SPEC, NOW)
    assert (summary.min, summary.sources[0]) == expected


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        ("replace general --yes", "either name them"),
        ("replace general one --all", "either name them"),
        ("replace general one --cancel", "run just `replace general --cancel`"),
        ("scale general 3 --timeout 5m", "add --wait"),
    ],
)
def test_an_unclear_request_is_refused(arguments, hint, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["autoscaler-adapter", *arguments.split()])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert hint in capsys.readouterr().err
