"""How long a silence may be."""

import math
import random

import pytest

from raytrack.inside.signs import END, EXIT, SAVE, START, STEP, VALIDATION
from raytrack.policy.silence import Pace, Wait, allowed_for_evaluation, allowed_seconds

MINUTE, HOUR = 60, 3600


def learnt(step=10.0, **longest):
    """A sweep that has run for 200 even steps, and has validated."""
    pace = Pace({START: MINUTE, STEP: step, **longest}, most_reports=200, has_validated=True)
    for _ in range(200):
        pace.learn_step(step, has_validation=False)
    return pace


def allowed(pace, activity=STEP, fixed=None, **wait):
    return allowed_seconds(pace, Wait([activity], **wait), fixed)


def test_a_hang_among_quick_steps_is_found_in_half_an_hour():
    assert allowed(learnt()) == 30 * MINUTE


@pytest.mark.parametrize("activity", [START, STEP, VALIDATION, SAVE, END])
def test_anything_gets_hours_before_the_sweep_has_shown_its_pace(activity):
    assert allowed(Pace(), activity) >= 3 * HOUR


def test_a_few_quick_rows_at_the_start_do_not_teach_how_long_an_epoch_takes():
    assert allowed(Pace({START: 5, STEP: 0.01}, most_reports=3, has_validated=True)) >= 3 * HOUR


def test_a_start_may_have_to_download_the_model_though_the_others_did_not():
    assert allowed(learnt(), START) >= HOUR


def test_a_first_validation_may_take_100_steps_whether_or_not_the_loop_announces_it():
    pace = learnt(step=5 * MINUTE)
    assert allowed(pace, VALIDATION) > 500 * MINUTE
    pace.has_validated = False
    assert allowed(pace) > 500 * MINUTE


def test_a_long_validation_does_not_loosen_the_limit_on_steps():
    pace = learnt(validation=2 * HOUR)
    assert allowed(pace) == 30 * MINUTE and allowed(pace, VALIDATION) >= 6 * HOUR


def test_a_slow_config_gets_longer_in_proportion():
    pace = learnt(validation=20 * MINUTE)
    assert allowed(pace, VALIDATION, mean_step=80) == 8 * allowed(pace, VALIDATION, mean_step=10)


def test_steps_with_a_heavy_tail_get_a_wider_margin():
    rng, pace = random.Random(0), learnt()
    steps = [10 * rng.paretovariate(1.5) for _ in range(200)]
    for seconds in steps:
        pace.learn_step(seconds, has_validation=False)
    assert allowed(pace) > 20 * max(steps)


def test_work_that_has_no_checkpoint_is_waited_for_as_long_as_it_took_except_at_its_exit():
    assert allowed(learnt(), unsaved=5 * HOUR) == 5 * HOUR
    assert allowed(learnt(), EXIT, unsaved=5 * HOUR) == 30 * MINUTE


@pytest.mark.parametrize("fixed", [None, 60])
def test_a_repeat_gets_several_times_as_long(fixed):
    assert allowed(learnt(), fixed=fixed, stalls=1) >= 3 * allowed(learnt(), fixed=fixed)
    assert allowed_for_evaluation(Pace(), "e", 1, fixed) >= 3 * allowed_for_evaluation(Pace(), "e", 0, fixed)


def test_a_fixed_time_holds_from_the_start_and_zero_turns_it_off():
    assert allowed(Pace(), START, fixed=60, unsaved=HOUR) == 60
    assert allowed(learnt(), fixed=0) == allowed_for_evaluation(Pace(), "e", 0, 0) == math.inf
