import random

from hypothesis import given
from hypothesis import strategies as st

from raytrack.scheduling.ladder import Ladder, quota, rungs_of

SCORES = st.lists(
    st.lists(st.sampled_from([None, 0.1, 0.2, 0.3, 0.4]), min_size=3, max_size=3), min_size=1, max_size=15
)


@given(SCORES, st.integers(0, 99), st.sampled_from([2, 3, 4]))
def test_any_order_of_arrival_gives_the_verdicts_of_plain_synchronous_halving(scores, seed, factor):
    curves = {f"{number:02d}": curve for number, curve in enumerate(scores)}
    expected, survivors = {}, sorted(curves)
    for level in range(3):
        ranked = sorted(sorted(survivors), key=lambda trial: -(curves[trial][level] or -1))
        survivors = ranked[: quota(len(ranked), factor)]
        expected |= {trial: level + 1 for trial in ranked if trial not in survivors}

    ladder, at, cut, rng = Ladder([1, 2, 3], factor), dict.fromkeys(curves, 0), {}, random.Random(seed)
    while ready := [t for t in curves if t not in cut and at[t] < 3 and ladder.waits_at(t) is None]:
        trial = rng.choice(ready)
        at[trial] += 1
        ladder.record(trial, at[trial], curves[trial][at[trial] - 1])
        for judged, decisions in ladder.decide(curves.keys() - cut.keys()).items():
            if decisions[-1].action == "stop":
                cut[judged] = decisions[-1].rung
    assert cut == expected
    assert all(ladder.waits_at(trial) is None for trial in curves)


def test_a_leader_goes_on_before_the_rung_is_full():
    ladder = Ladder([1], 3)
    for number in range(8):
        ladder.record(str(number), 1, number / 10)
    verdicts = {trial: found[0].action for trial, found in ladder.decide(set(map(str, range(9)))).items()}
    assert verdicts == dict.fromkeys("01234", "stop") | dict.fromkeys("67", "promote")


def test_a_late_validation_counts_for_one_rung_only():
    ladder = Ladder(rungs_of(27, 1, 3), 3)
    assert ladder.record("a", 10, 0.5) and ladder.waits_at("a") == 9
    assert not ladder.record("a", 20, 0.9)


def test_a_failed_trial_takes_no_place():
    ladder = Ladder([1], 3)
    for trial, score in zip("abc", (0.9, 0.2, 0.1), strict=True):
        ladder.record(trial, 1, score)
    assert [found[0].action for found in ladder.decide({"b", "c"}, failed={"a"}).values()] == ["promote"] * 2


def test_a_leader_that_finds_the_places_taken_after_its_failure_is_told_so():
    ladder = Ladder([1], 3, places=())
    for trial, score in enumerate([0.9, 0.8, 0.7, 0.3, 0.2, 0.1]):
        ladder.record(str(trial), 1, score)
    ladder.decide([], failed=["0"])
    (verdict,) = ladder.decide(["0"])["0"]
    assert verdict.action == "stop" and "others had been given those places" in verdict.reason
