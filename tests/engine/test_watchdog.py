"""Hangs, long silences and stops, through the shipped driver and watchdog on an untroubled simulated sweep."""

import math

import pytest

from raytrack.engine.events import STALL
from raytrack.inside import signs
from raytrack.policy.silence import Pace, Silence
from raytrack.scheduling.halving import Halving
from raytrack.store.location import SWEEP, locate
from raytrack.store.silences import WatchFile, read
from tests.engine.simulation import World
from tests.engine.test_decisions import PLAIN, reached, states

MINUTE, HOUR, NEVER = 60, 3600, math.inf


def make(delays, stall_seconds=None, steps=6, count=1, **choices):
    """``delays`` has, by trial and step, the further seconds of each time that it is run. The last goes on."""
    own = {"scheduler": "none", "saves_at": lambda *_: True, "places": 1, "steps": steps, "count": count}
    world = World(0, **{**PLAIN, **own, "score": lambda trial, step: step / 100, "longest_move": 30, **choices})

    def seconds(*place):
        times = delays.get(place, [0])
        return times.pop(0) if len(times) > 1 else times[0]

    world.hangs.seconds, world.hangs.stall_seconds = seconds, stall_seconds
    return world


def run(*arguments, **options):
    world = make(*arguments, **options)
    world.run()
    return world


def stalls(world, trial=0):
    failures = states(world)[trial].failures
    assert {failure.kind for failure in failures} <= {STALL}
    return [(failure.step, round(failure.silent / MINUTE)) for failure in failures]


def on_each_move(world, act):
    world.user.act = lambda: None
    world.disturb = act


@pytest.mark.parametrize("step", [1, 4])
def test_a_trial_that_hangs_resumes_from_its_checkpoint_and_the_next_gets_its_place(step):
    world = run({("t0", step): [NEVER, 0]}, 600, count=2)
    assert reached(world) == [6, 6] and stalls(world) == [(step - 1, 10)]


def test_the_time_is_learnt_from_the_trial_before():
    world = run({("t1", 4): [NEVER, 0]}, steps=12, count=2)
    assert stalls(world, 1) == [(3, 30)]


def test_a_slow_validation_finishes_at_the_second_try_and_is_not_killed_again():
    world = run({(trial, step): [25 * MINUTE] for trial in ("t0", "t1") for step in (3, 6)}, 600, count=2)
    assert reached(world) == [6, 6] and [stalls(world, 0), stalls(world, 1)] == [[(2, 10)], []]


def test_a_trial_that_always_hangs_at_one_place_fails_after_ever_longer_tries():
    world = run({("t0", 3): [NEVER]}, 300, count=2)
    assert stalls(world) == [(2, 5), (2, 20), (2, 80)]
    assert [state.state for state in states(world)] == ["failed", "finished"]


def test_signs_keep_a_long_step_alive():
    assert stalls(run({("t0", 3): [HOUR]}, 300, gives_signs=True)) == []


def test_a_script_that_is_silent_for_hours_before_its_only_report_is_left_alone():
    assert stalls(run({("t0", 1): [3 * HOUR]}, steps=1)) == []


def test_zero_turns_the_watchdog_off():
    assert stalls(run({("t0", 3): [20 * HOUR]}, 0, longest_move=120)) == []


def test_the_time_that_a_trial_is_held_at_a_rung_is_no_silence():
    def judge():
        return Halving("score", max_t=4, grace_period=1, reduction_factor=2)

    choices = {"scheduler": "own", "make_judge": judge, "places": 2, "gives_signs": True, "longest_move": 10}
    world = run({("t1", 1): [8 * MINUTE]}, 120, steps=4, count=2, **choices)
    assert stalls(world, 0) == [] and world.hangs.stored_pace.longest[signs.STEP] < 120


def test_the_time_that_the_driver_was_suspended_is_no_silence():
    world = make({("t0", 3): [2 * MINUTE]}, 600)
    suspensions = [2 * HOUR]

    def suspend(sweep):
        if suspensions and any(trial.actor and trial.actor.is_slow for trial in sweep.trials.values()):
            world.fibers.now += suspensions.pop()

    on_each_move(world, suspend)
    world.run()
    assert not suspensions and stalls(world) == [] and world.holder.driver.watchdog.pace.longest[signs.STEP] < 600


def test_what_was_learnt_outlasts_the_driver():
    world = make({("t0", 2): [25 * MINUTE], ("t0", 5): [25 * MINUTE]}, 600)

    def crash_once(sweep):
        if len(world.drivers) == 1 and sweep.trials and reached(world) == [4]:
            sweep.connection.dead = True

    on_each_move(world, crash_once)
    world.run()
    assert len(world.drivers) == 2 and stalls(world) == [(1, 10)]


@pytest.mark.parametrize(("seconds", "ends_by_itself"), [(20 * MINUTE, True), (NEVER, False)])
def test_a_script_gets_long_for_its_work_after_training_and_keeps_its_result_if_it_hangs(seconds, ends_by_itself):
    world = run({("t0", "end"): [seconds]}, 300, runs_on=True)
    [state] = states(world)
    assert (state.state, state.latest.step, state.failures) == ("finished", 6, [])
    assert world.seen["stalls"] == (not ends_by_itself)


@pytest.mark.parametrize("stuck_upload", [False, True])
def test_a_stop_frees_the_place_of_a_trial_that_hangs_within_a_minute(stuck_upload):
    world = make({("t0", 2): [NEVER]}, count=2, longest_move=2)
    uploads = [NEVER] * stuck_upload
    world.upload_seconds = lambda: uploads.pop() if uploads else 1
    asked_at = []

    def stop(sweep):
        if not asked_at and any(trial.actor and trial.actor.is_slow for trial in sweep.trials.values()):
            asked_at.append(world.now)
            world.user.stop("t0")

    on_each_move(world, stop)
    world.run()
    assert reached(world) == [1, 6] and states(world)[1].started_at - asked_at[0] < 45


def test_an_evaluation_that_hangs_is_run_again():
    world = run({("t0", "evaluation"): [NEVER, 0]}, 300, steps=1, scoring="evaluator")
    assert world.seen["stalled evaluations"] == 1 and states(world)[0].latest.metrics["score"] == 0.01


def test_an_evaluator_that_always_hangs_gets_its_longer_tries_for_one_checkpoint_only():
    world = run({("t0", "evaluation"): [NEVER]}, 300, steps=3, scoring="evaluator", places=2)
    assert world.seen["stalled evaluations"] == 3 + 1 + 1
    assert "no progress" in states(world)[0].latest.evaluated["judge"]


def test_an_evaluation_that_waits_for_a_place_is_not_silent():
    world = run({("t0", 3): [HOUR]}, 300, scoring="evaluator", gives_signs=True)
    assert world.seen["stalled evaluations"] == 0


def test_readers_are_told_of_a_silence_long_before_the_kill_and_of_its_end():
    world = make({("t0", 3): [10 * MINUTE]}, steps=30)
    told = []
    on_each_move(world, lambda sweep: told.extend(world.now - one.since for one in world.hangs.silences.values()))
    world.run()
    assert min(told) < 3 * MINUTE and world.hangs.silences == {} and world.hangs.writes < 20


def test_the_watchdogs_file_gives_back_what_was_written_and_nothing_if_it_is_damaged(tmp_path):
    experiment = locate(tmp_path)
    (experiment / SWEEP).create()
    pace, silences = Pace({signs.STEP: 2.0}, [1.0, 2.0], 2, 3.0), {"t0": Silence(5.0, math.inf, signs.SAVE)}
    WatchFile(experiment).write(pace, silences)
    assert (WatchFile(experiment).pace(), read(experiment)) == (pace, silences)
    (tmp_path / SWEEP / "watch.json").write_text("[")
    assert (WatchFile(experiment).pace(), read(experiment)) == (Pace(), {})
