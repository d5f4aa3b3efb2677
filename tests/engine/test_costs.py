import pytest

from raytrack.engine.costs import cost_of
from raytrack.engine.events import Committed, Reported, Started, StateChanged
from raytrack.policy.period import between_interruptions, save_period


def row(step, time, saving=None, validating=None, **metrics):
    return Reported({"training_iteration": step, **metrics}, time, saving, validating)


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
        Committed("checkpoint_000001", {}, 1044),
        StateChanged("finished", 1046),
    ]
    cost = cost_of(events)
    assert parts(cost) == [30 + 20, 40, 4, 3 + 2, 10 + 7, 0]
    assert (cost.held, cost.gpu_seconds) == (70 + 46, 2 * 116)


def test_reports_that_come_in_a_burst_keep_their_validation_time():
    events = [Started(0, {}, 0), row(1, 10), row(2, 30), row(3, 30, validating=10)]
    assert parts(cost_of(events)) == [5, 15, 10, 0, 0, 0]


def test_an_attempt_that_never_reports_was_starting():
    assert parts(cost_of([Started(0, {}, 5), StateChanged("failed", 12)])) == [7, 0, 0, 0, 0, 0]


@pytest.mark.parametrize(("cost", "between"), [(0.1, 14_400), (5, 3600), (60, 1800)])
def test_no_other_period_wastes_less(cost, between):
    def waste(period):  # Daly's expected time for a second of work, with interruptions at random.
        return between * (2.718281828 ** ((period + cost) / between) - 1) / period

    chosen = save_period(cost, between)
    assert waste(chosen) <= min(waste(0.9 * chosen), waste(1.1 * chosen))


def test_interruptions_set_the_period_once_there_are_any():
    assert (between_interruptions(600, 0), between_interruptions(600, 3)) == (4 * 3600, 200)
