import math

import pytest
from ray import tune
from ray.tune.search.optuna import OptunaSearch

import raytrack
from raytrack import PassKHalvingScheduler, PassKScheduler, TrackingCallback, session
from raytrack.results.experiment import open_sweep
from tests.conftest import slow
from tests.loops import (
    Counter,
    KillDriver,
    by_index,
    keeping,
    last_steps,
    logged_steps,
    notes,
    report,
    resumed_step,
    run_until_killed,
    scripted,
    sweep,
    vals,
)

pytestmark = pytest.mark.usefixtures("cluster")

QUALITY = [0.8, 0.7, 0.6, 0.1, 0.9, 0.2, math.nan, 0.3, 0.4]


def decisions(analysis):
    logs = {trial.state.trial_id: trial.state for trial in open_sweep(analysis).trials}
    return [logs[trial.trial_id].decisions for trial in by_index(analysis)]


@pytest.mark.parametrize("concurrency", [None, *slow(1)])
def test_it_halves_exactly_and_redoes_no_step(tmp_path, concurrency):
    train = scripted([vals(*[None, score] * 9) for score in QUALITY], log=tmp_path / "log")
    scheduler = PassKHalvingScheduler(max_t=9)
    analysis = sweep(train, tmp_path, 9, scheduler=scheduler, max_concurrent_trials=concurrency)
    assert last_steps(analysis) == [9, 4, 2, 2, 9, 2, 2, 2, 2]
    assert len(notes(tmp_path / "log")) == sum(last_steps(analysis))
    assert logged_steps(by_index(analysis)[0]) == list(range(1, 10))
    cut = decisions(analysis)[1][-1]
    assert (cut.action, cut.rung, cut.cutoff, sorted(cut.peers.values())) == ("stop", 3, 0.8, [0.8, 0.9])


@pytest.mark.slow
def test_a_restart_changes_no_verdict(tmp_path):
    def run():
        train = scripted([vals(*[score] * 9) for score in QUALITY], log=tmp_path / "log")
        kills = [KillDriver(tmp_path / "a", 3, 1, "result"), KillDriver(tmp_path / "b", 4, 5)]
        options = {"callbacks": [TrackingCallback(), *kills], "resume": "AUTO", "max_concurrent_trials": 1}
        return sweep(train, tmp_path, 9, scheduler=PassKHalvingScheduler(max_t=9), **options)

    run_until_killed(run)
    run_until_killed(run)
    assert last_steps(run()) == [9, 3, 1, 1, 9, 1, 1, 1, 1]
    assert len(notes(tmp_path / "log")) == 27 + 1  # Only the report whose checkpoint the first kill cut off.


@pytest.mark.slow
def test_patience_survives_a_restart_and_a_stopped_trial_stays_stopped(tmp_path):
    def run():
        train = scripted([vals(0.9, 0.9), vals(0.5, 0.1, 0.1, 0.1, 0.1, 0.1)], log=tmp_path / "log")
        kills = [KillDriver(tmp_path / "a", 0, 1), KillDriver(tmp_path / "b", 1, 3)]
        options = {"callbacks": [TrackingCallback(), *kills], "resume": "AUTO", "max_concurrent_trials": 1}
        return sweep(train, tmp_path, 2, scheduler=PassKScheduler(target=0.9, patience=3), **options)

    run_until_killed(run)
    run_until_killed(run)
    assert last_steps(run()) == [1, 4]
    assert len(notes(tmp_path / "log")) == 5


@pytest.mark.slow
def test_a_failed_trial_blocks_no_rung_with_a_limited_searcher(tmp_path):
    def train(config):
        if config["x"] < 0.5:
            raise RuntimeError("diverged")
        for step in range(resumed_step() + 1, 9):
            report(step, vals(config["x"])[0])

    search = OptunaSearch(points_to_evaluate=[{"x": x} for x in (0.6, 0.1, 0.9, 0.7, 0.8)])
    options = {"metric": "val/pass_k", "mode": "max", "num_samples": 5, "config": {"x": tune.uniform(0, 1)}}
    options |= {"search_alg": search, "max_concurrent_trials": 2, "raise_on_failed_trial": False}
    analysis = sweep(train, tmp_path, scheduler=PassKHalvingScheduler(max_t=3), **options)
    steps = {trial.config["x"]: trial.last_result.get("training_iteration") for trial in analysis.trials}
    assert steps == {0.6: 1, 0.1: None, 0.9: 3, 0.7: 1, 0.8: 3}


@pytest.mark.slow
def test_a_trial_with_no_checkpoint_is_never_paused(tmp_path):
    train = scripted([vals(*[score] * 9) for score in (0.9, 0.8, 0.1)], lambda step: False, log=tmp_path / "log")
    analysis = sweep(train, tmp_path, 3, scheduler=PassKHalvingScheduler(max_t=4), max_concurrent_trials=1)
    assert (last_steps(analysis), len(notes(tmp_path / "log"))) == ([4, 4, 1], 9)


def test_class_trainables_pause_and_a_full_waiting_room_is_judged(tmp_path):
    config = {"i": tune.grid_search(list(range(6))), "rate": tune.sample_from(lambda config: 9 - config["i"])}
    scheduler = PassKHalvingScheduler(max_t=3, max_paused=3)
    options = {"config": config, "checkpoint_config": keeping(1), "max_concurrent_trials": 1}
    analysis = sweep(Counter, tmp_path, scheduler=scheduler, **options)
    assert last_steps(analysis) == [3, 3, 1, 1, 1, 1]
    assert by_index(analysis)[0].last_result["val"]["pass_k"] == 27


@pytest.mark.slow
def test_the_plan_reaches_the_loop(tmp_path):
    def train(config):
        for step in range(resumed_step() + 1, 21):
            rollouts = session.validation_rollouts(step, 8, k=4)
            report(step, {"rollouts": rollouts, **vals(0.5 if rollouts else None)[0]})

    analysis = sweep(train, tmp_path, scheduler=PassKHalvingScheduler(max_t=20, validation_share=0.5))
    rollouts = raytrack.load(analysis).history()["rollouts"].to_pylist()
    assert {step: n for step, n in enumerate(rollouts, 1) if n} == dict.fromkeys([1, 3, 4, 8, 9, 12, 16, 20], 4)
