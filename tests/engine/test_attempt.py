import time
from types import SimpleNamespace

import pytest

from raytrack.engine.attempt import DEADLINES, HELD, MOVES, Attempt, Input, Order, Phase
from raytrack.engine.driver import Driver
from raytrack.engine.life import IllegalMove
from raytrack.engine.mailbox import Note

ENDS = {Phase.PAUSED, Phase.MOVED, Phase.STOPPED}


def orders(*inputs):
    attempt = Attempt(0)
    return [order and order.value for order in (attempt.take(Input[what], 0) for what in inputs)]


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        ("REPORT SAVE NEED_SAVE", ["continue", "continue", "ask to save"]),
        ("WAIT PROMOTE REPORT", ["hold", "continue", "continue"]),
        ("WAIT STOP STORED", ["hold", "hold", "stop"]),
        ("WAIT TIMEOUT STORED", ["hold", "hold", "pause"]),
        ("WAIT DEATH", ["hold", "continue"]),
        ("PAUSE UNSTORED REPORT", ["hold", "continue", "continue"]),
        ("NOTICE REPORT SAVE UNSTORED SAVE STORED", ["ask to save", "continue", "hold", "continue", "hold", "pause"]),
        ("NOTICE STOP SAVE STORED", ["ask to save", None, "hold", "stop"]),
        ("STOP NOTICE REPORT UNSTORED", [None, None, "hold", "stop"]),
        ("STOP LAST REPORT", [None, "continue", "hold"]),
        ("STOP_WHEN_SCORED REPORT SCORED REPORT", [None, "continue", None, "hold"]),
        ("STOP_WHEN_SCORED REPORT SAVE", [None, "continue", "hold"]),
        ("HALT STORED", ["hold", "stop"]),
    ],
)
def test_the_orders_that_follow_these_inputs(inputs, expected):
    assert orders(*inputs.split()) == expected


@pytest.mark.parametrize("phase", sorted(set(Phase) - ENDS - {Phase.TRAINING, Phase.LEAVING}, key=str))
def test_time_alone_ends_every_wait(phase):
    attempt, waited = Attempt(0, phase=phase), 0
    while attempt.phase not in ENDS:
        waited += DEADLINES[attempt.phase]
        attempt.take(Input.TIMEOUT, waited)
    assert waited <= 3 * 3600 and attempt.deadline is None


def test_no_hold_outlasts_its_workers_and_no_pause_or_stop_comes_before_the_saves_or_their_deadline():
    assert all(MOVES[phase, Input.DEATH][1] is Order.CONTINUE for phase in HELD)
    ending = {
        what for (phase, what), (_, order) in MOVES.items() if order in (Order.PAUSE, Order.STOP) and phase not in ENDS
    }
    assert ending == {Input.STORED, Input.UNSTORED, Input.TIMEOUT}


def test_a_move_that_is_not_in_the_table_is_an_error():
    with pytest.raises(IllegalMove, match="training cannot take the arrival"):
        orders("STORED")


def test_a_stop_from_before_an_untracked_attempts_first_report_holds():
    driver, trial = Driver(None, time), SimpleNamespace(id="a")
    driver.will_stop(trial, "experiment")
    driver.heard(trial, Note(), pausable=False)
    assert driver.answer(trial, None, {}) is Order.STOP
