"""Trials that Ray makes one by one, between two whole snapshots."""

import json

import pytest
import ray.data
from ray import tune
from ray.tune.search.optuna import OptunaSearch

import raytrack
from raytrack._ray import snapshot
from tests.loops import (
    KillDriver,
    last_steps,
    note,
    notes,
    report,
    resumed_step,
    run_until_killed,
    scripted,
    sweep,
    vals,
)

pytestmark = pytest.mark.usefixtures("cluster")


@pytest.fixture(autouse=True)
def ray_stores_no_snapshots_of_its_own(monkeypatch):
    monkeypatch.setenv("TUNE_GLOBAL_CHECKPOINT_S", "1000")


def listed(root):
    return len(json.loads(max(root.glob("sweep/experiment_state*")).read_text())["trial_data"])


@pytest.mark.parametrize("optuna", [False, True])
def test_trials_that_rays_snapshot_lacks_are_resumed_and_their_searcher_learns_from_them(tmp_path, optuna):
    def train(config):
        for step in range(resumed_step() + 1, 4):
            note(tmp_path / "log", config["i"], step)
            report(step, {"score": config["i"] + step / 10})

    def run():
        searcher = OptunaSearch(points_to_evaluate=[{"i": i} for i in range(5)]) if optuna else None
        options = {"search_alg": searcher, "config": {"i": tune.randint(0, 9)}, "num_samples": 5} if optuna else {}
        callbacks = [raytrack.TrackingCallback(), KillDriver(tmp_path / "killed", 3, 2, "result")]
        options |= {"metric": "score", "mode": "max", "max_concurrent_trials": 1, "resume": "AUTO"}
        return sweep(train, tmp_path, 5, callbacks, **options), searcher

    run_until_killed(run)
    assert listed(tmp_path) == 1
    analysis, searcher = run()
    assert last_steps(analysis) == [3] * 5 and listed(tmp_path) == 5
    steps = [[i, step] for i in range(5) for step in ((1, 2, 2, 3) if i == 3 else (1, 2, 3))]
    assert notes(tmp_path / "log") == steps
    assert len(raytrack.load(tmp_path / "sweep").history()) == 15
    assert not list(tmp_path.glob("sweep/raytrack/added*"))
    if optuna:
        assert [one.value for one in searcher._ot_study.trials] == [i + 0.3 for i in range(5)]


@pytest.mark.parametrize("optuna", [False, True])
def test_a_searcher_that_was_stored_before_its_last_trials_catches_up(tmp_path, optuna):
    class KillInThird(tune.Callback):
        def on_trial_start(self, iteration, trials, trial, **info):
            if len(trials) == 3:
                KillDriver(tmp_path / "killed", 0, 0)._maybe(trial, {"training_iteration": 0}, "save")

    def run():
        options = {"config": {"i": 0, "x": tune.uniform(0, 1)}, "metric": "val/pass_k", "mode": "max", "resume": "AUTO"}
        options |= {"search_alg": OptunaSearch() if optuna else None, "num_samples": 4, "max_concurrent_trials": 1}
        return sweep(scripted([vals(0.1, 0.2)]), tmp_path, 1, [raytrack.TrackingCallback(), KillInThird()], **options)

    def run_without_storing_the_searcher():
        snapshot._SEARCHER_LAG = 1
        run()

    run_until_killed(run_without_storing_the_searcher)
    assert last_steps(run()) == [2] * 4
    assert len(raytrack.load(tmp_path / "sweep").history()) == 8


@pytest.mark.parametrize("seconds, whole", [(1000, 2), (0, 5)])
def test_the_whole_snapshot_is_stored_by_the_clock_and_not_for_each_trial(tmp_path, monkeypatch, seconds, whole):
    monkeypatch.setattr(snapshot, "_ADDITION_SECONDS", seconds)
    sweep(lambda config: {"score": 1}, tmp_path, 4, max_concurrent_trials=1)
    assert [path.name for path in tmp_path.glob("sweep/raytrack/*.zip")] == [f"snapshot-{whole:08d}.zip"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning:ray.data.context")
def test_a_dataset_in_the_config_is_stored_as_its_lineage_as_ray_stores_it(tmp_path):
    sweep(lambda config: {"score": 1}, tmp_path, config={"data": ray.data.range(3)})
    assert b"_deserialize_and_fully_execute".hex() in max(tmp_path.glob("sweep/experiment_state*")).read_text()
