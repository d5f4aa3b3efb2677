import json

import pytest

from raytrack import RuntimeEstimator, Timer, evaluation_period


def fed(seconds, total=100, **options):
    estimator = RuntimeEstimator(total, **options)
    for step, value in enumerate(seconds, 1):
        estimator.update(step, value)
    return estimator


def test_it_is_unknown_at_first_and_zero_at_the_end():
    assert [fed([1] * steps, 3).remaining() for steps in range(4)] == [None, None, 1, 0]


@pytest.mark.parametrize("steps", [5, 12, 40])
def test_warm_up_is_left_out(steps):
    assert fed([30, 8, 3] + [1] * (steps - 3)).remaining() == pytest.approx(100 - steps)


def test_exactly_the_phases_still_due_are_counted():
    estimator = RuntimeEstimator(110, {"evaluate": 25, "save": 40})
    for step in range(1, 51):
        estimator.update(step, 1, {n: s for n, s in (("evaluate", 10), ("save", 3)) if step % estimator.every[n] == 0})
    assert estimator.remaining() == 60 + 2 * 10 + 3


def test_drift_is_followed():
    times = [1 + step / 50 for step in range(100)]
    assert fed(times[:40]).remaining() == pytest.approx(sum(times[40:]), rel=0.01)


def test_early_drift_is_not_extended_to_the_end_of_a_long_run():
    times = [1 + step / 50 for step in range(100)]
    assert 3 < fed(times, 10_100).remaining() / 10_000 < 6


def test_a_jump_in_level_is_not_taken_for_drift():
    assert fed([1] * 20 + [2] * 40).remaining() == pytest.approx(80, rel=0.02)


def test_a_resume_continues_and_leaves_out_its_own_warm_up():
    resumed = RuntimeEstimator(100)
    resumed.load_state_dict(json.loads(json.dumps(fed([1] * 50).state_dict())))
    assert resumed.remaining() == 50
    for step, seconds in ((51, 40), (52, 6), (53, 1)):
        resumed.update(step, seconds)
        assert resumed.remaining() == 100 - step


def test_its_state_is_bounded():
    assert len(json.dumps(fed([1] * 20_000, 10**6).state_dict())) < 2000


def test_unit_and_period():
    assert fed([36] * 50, unit="hours").remaining() == 0.5
    assert (evaluation_period(300, 12), evaluation_period(10, 3)) == (25, 3)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: RuntimeEstimator(0), "total_steps"),
        (lambda: RuntimeEstimator(5, {"evaluate": 0}), "evaluate"),
        (lambda: RuntimeEstimator(5, unit="weeks"), "weeks"),
        (lambda: RuntimeEstimator(5).update(1, float("nan")), "seconds"),
        (lambda: Timer(every={"evaluate": 5}), "total_steps"),
        (lambda: Timer().record("x", -1), "negative"),
        (lambda: evaluation_period(3, 4), "4 times"),
    ],
)
def test_bad_values_are_named(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()
