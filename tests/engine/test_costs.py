import pytest

from raytrack.engine.costs import attempts_in, cost_of
from raytrack.engine.events import Committed, Decided, Failed, Reported, Started, StateChanged
from raytrack.policy.period import between_interruptions, save_period


def row(step, time, saving=None, validating=None, **metrics):
    return Reported({"training_iteration": step, **metrics}, time, saving, validating)


def cost_in(events):
    return cost_of(attempts_in(events))


def parts(cost):
    return [cost.starting, cost.training, cost.validating, cost.saving, cost.redone, cost.other]


def test_the_parts_of_an_interrupted_trial_and_no_downtime():
    events = [
        Started(0, {}, 105, gpus=2, held_since=100),
        row(1, 140),
        row(2, 153, saving=3),
        row(3, 163),
        StateChanged("queued", 170),
        Started(2, {}, 1000, gpus=2),
        row(3, 1030),
        row(4, 1044, **{"timing/evaluate/mean": 4}),
        Committed("checkpoint_000001", {}, 1044, arrived=1046),
        StateChanged("finished", 1046),
    ]
    cost = cost_in(events)
    assert parts(cost) == [30 + 20, 40, 4, 3 + 2, 10 + 7, 0]
    assert (cost.held, cost.gpu_seconds) == (70 + 46, 2 * 116)
    assert (cost.crashes, cost.restarting, cost.lost_to_crashes) == (1, 20, 20 + 17)


@pytest.mark.parametrize(
    ("end", "expected"),
    [
        ([StateChanged("finished", 25.5)], [0.5, 0, 5]),
        ([Decided("wait", "rung", "", time=20), StateChanged("queued", 25.5)], [0, 0, 5.5]),
        ([Failed("MemoryError", 25.5), StateChanged("failed", 25.5)], [0, 5.5, 0]),
    ],
)
def test_the_time_after_the_last_save_has_arrived_is_not_saving(end, expected):
    events = [Started(0, {}, 0, gpus=1), row(1, 10), row(2, 20), Committed("checkpoint_000000", {}, 20, arrived=20.5)]
    assert parts(cost_in(events + end))[3:] == expected


@pytest.mark.parametrize("around", [False, True])
def test_a_save_counts_once_whether_its_span_is_before_the_report_or_around_it(around):
    """A step trains for 5 s, writes for 1 s, and its report uploads for 4 s."""
    rows = [row(step, 10 * step, saving=4, **{"wait/report/mean": 4 * (step > 1)}) for step in range(1, 5)]
    for one in rows[around:]:
        one.metrics["timing/save/mean"] = 5 if around else 1
    assert parts(cost_in([Started(0, {}, 0), *rows])) == [around, 20, 0, 20 - around, 0, 0]


def test_what_the_timer_calls_a_wait_is_billed_as_one_and_a_rung_counts_once():
    waits = {"wait/report/mean": 3, "wait/data/mean": 1}
    rung = [Decided("wait", "rung", "", time=15), Decided("promote", "rung", "", time=17)]
    events = [Started(0, {}, 0), row(1, 6), row(2, 15, **waits), *rung, row(3, 24, **waits)]
    assert parts(cost_in(events)) == [1, 15, 0, 0, 0, 8]


def test_a_pause_or_a_notice_is_no_crash():
    events = [Started(0, {}, 1, gpus=1), row(1, 9), StateChanged("paused", 9), Started(1, {}, 20, gpus=1), row(2, 30)]
    events += [Decided("pause", "notice", "", time=30), StateChanged("queued", 31), Started(2, {}, 40), row(3, 50)]
    cost = cost_in(events)
    assert (cost.crashes, cost.lost_to_crashes) == (0, 0)


def test_reports_that_come_in_a_burst_keep_their_validation_time():
    events = [Started(0, {}, 0), row(1, 10), row(2, 30), row(3, 30, validating=10)]
    assert parts(cost_in(events)) == [5, 15, 10, 0, 0, 0]


def test_an_attempt_that_never_reports_was_starting():
    assert parts(cost_in([Started(0, {}, 5), StateChanged("failed", 12)])) == [7, 0, 0, 0, 0, 0]


@pytest.mark.parametrize(("cost", "between"), [(0.1, 14_400), (5, 3600), (60, 1800)])
def test_no_other_period_wastes_less(cost, between):
    def waste(period):  # Daly's expected time for a second of work, with interruptions at random.
        return between * (2.718281828 ** ((period + cost) / between) - 1) / period

    chosen = save_period(cost, between)
    assert waste(chosen) <= min(waste(0.9 * chosen), waste(1.1 * chosen))


def test_interruptions_set_the_period_once_there_are_any():
    assert (between_interruptions(600, 0), between_interruptions(600, 3)) == (4 * 3600, 200)
