import json
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from ray import tune
from ray.tune.schedulers import HyperBandScheduler, PopulationBasedTraining
from ray.tune.search.optuna import OptunaSearch

import raytrack
from raytrack import TrackingCallback
from raytrack.cli import main
from tests.conftest import slow
from tests.loops import (
    Counter,
    KillDriver,
    by_index,
    first_time,
    keeping,
    last_steps,
    logged_steps,
    notes,
    on_disk,
    report,
    resumed_step,
    run_until_killed,
    scripted,
    sweep,
    vals,
)

pytestmark = pytest.mark.usefixtures("cluster")

SCORES = [None, 0.1, None, 0.2, None, 0.9, None, 0.3, None, 0.4]


def tuner(train, root, callbacks):
    return tune.Tuner(
        train,
        param_space={"i": tune.grid_search([0, 1])},
        tune_config=tune.TuneConfig(max_concurrent_trials=1, reuse_actors=True),
        run_config=tune.RunConfig("sweep", str(root), callbacks=callbacks, checkpoint_config=keeping(1), verbose=0),
    )


@pytest.mark.parametrize("torn", ["experiment_state", *slow(None, "basic-variant-state", "by command")])
def test_a_killed_tuner_resumes_from_the_newest_commit(tmp_path, said, torn):
    train = scripted([vals(*SCORES)] * 2, lambda step: step % 2 == 0, log=tmp_path / "log")
    callbacks = [TrackingCallback(), KillDriver(tmp_path / "killed", 1, 8, "result")]
    run_until_killed(lambda: tuner(train, tmp_path, callbacks).fit())
    if torn:
        file = next((tmp_path / "sweep").glob("basic*" if "basic" in torn else "experiment_state*"))
        file.write_bytes(file.read_bytes()[:200])
    if torn == "by command":
        assert "can be resumed" in CliRunner().invoke(main, ["recover", str(tmp_path / "sweep")]).output
        assert len(tune.ExperimentAnalysis(tmp_path / "sweep").trials) == 2

    results = tune.Tuner.restore(str(tmp_path / "sweep"), train).fit()
    assert not results.errors and said("resumes from step 6")
    assert [step for i, step in notes(tmp_path / "log") if i == 1] == [*range(1, 9), *range(7, 11)]
    assert len(notes(tmp_path / "log")) == 22
    assert [(on_disk(one), logged_steps(one)) for one in results] == [([6, 10], list(range(1, 11)))] * 2
    assert raytrack.load(results).history()["training_iteration"].to_pylist() == list(range(1, 11)) * 2
    assert results.get_best_result("val/pass_k", "max", scope="all").metrics["done"]


def test_a_plain_experiment_whose_snapshot_names_a_deleted_checkpoint_is_adopted(tmp_path, said):
    class KeepStale(tune.Callback):
        def on_step_end(self, iteration, trials, **info):
            if trials[0].last_result.get("training_iteration") == 5:
                shutil.copytree(trials[0].local_experiment_path, tmp_path / "stale", dirs_exist_ok=True)

    train = scripted([vals(*SCORES)] * 2, lambda step: step % 2 == 0, log=tmp_path / "log")
    run_until_killed(lambda: tuner(train, tmp_path, [KeepStale(), KillDriver(tmp_path / "killed", 0, 6)]).fit())
    shutil.copytree(tmp_path / "stale", tmp_path / "sweep", dirs_exist_ok=True)
    assert not Path(tune.ExperimentAnalysis(tmp_path / "sweep").trials[0].checkpoint.path).exists()

    results = raytrack.restore(tmp_path / "sweep", train).fit()
    assert not results.errors and said("resumes from step 6", "snapshot names step 4")
    assert len(notes(tmp_path / "log")) == 20
    assert all({6, 10} <= set(on_disk(one)) for one in results)


def test_a_torn_snapshot_with_no_copy_is_refused_and_left_alone(tmp_path):
    train = scripted([vals(0.5)])
    sweep(train, tmp_path, callbacks=[])
    next((tmp_path / "sweep").glob("experiment_state*")).write_text("{")
    with pytest.raises(ValueError, match="Nothing was changed"):
        sweep(train, tmp_path, resume=True)
    assert len(list((tmp_path / "sweep").glob("experiment_state*"))) == 1


@pytest.mark.slow
def test_what_plain_ray_saved_between_two_tracked_sessions_is_no_orphan(tmp_path):
    def train(config):
        start = resumed_step()
        for step in (start + 1, start + 2):
            report(step, vals(step / 10)[0])
        raise RuntimeError("preempted")

    for callbacks in (None, [], None):
        analysis = sweep(train, tmp_path, callbacks=callbacks, resume="AUTO+ERRORED", raise_on_failed_trial=False)
    assert on_disk(analysis.trials[0]) == [1, 2, 3, 4, 5, 6]
    assert raytrack.load(analysis).history()["training_iteration"].to_pylist() == [1, 2, 3, 4, 5, 6]


def test_keep_overall_keeps_the_sweeps_best_and_unfinished_trials_resume_points(tmp_path):
    reports = [vals(i * 7 % 20 / 20, 0.01) for i in range(20)] + [[*vals(0.02, 0.01), {(): "fails"}]]
    options = {"checkpoint_config": keeping(None), "raise_on_failed_trial": False}
    analysis = sweep(scripted(reports), tmp_path, 21, [TrackingCallback(keep_overall=3)], **options)
    kept = {trial.config["i"]: on_disk(trial) for trial in analysis.trials if on_disk(trial)}
    assert kept == {11: [1], 14: [1], 17: [1], 20: [2]}
    reopened = tune.ExperimentAnalysis(tmp_path / "sweep").trials
    assert all(Path(trial.checkpoint.path).exists() for trial in reopened if trial.checkpoint)


@pytest.mark.filterwarnings("ignore:Using `CheckpointConfig.num_to_keep")
@pytest.mark.parametrize("kind", ["function", *slow("class", "synchronous")])
def test_pbt_with_one_checkpoint_never_loses_the_one_to_clone(tmp_path, kind):
    def train(config):
        state = resumed_step()
        while True:
            state += config["rate"]
            report(state, {"val": {"pass_k": state}})

    scheduler = PopulationBasedTraining(
        "training_iteration",
        perturbation_interval=3,
        hyperparam_mutations={"rate": [1, 2, 30]},
        synch=kind == "synchronous",
    )
    analysis = sweep(
        Counter if kind == "class" else train,
        tmp_path,
        config={"rate": tune.grid_search([1, 2, 30])},
        metric="val/pass_k",
        mode="max",
        scheduler=scheduler,
        stop={"training_iteration": 25},
        checkpoint_config=keeping(1, checkpoint_frequency=int(kind == "class")),
    )
    assert scheduler._num_perturbations > 0
    for trial in analysis.trials:
        scores = [row["val"]["pass_k"] for row in notes(Path(trial.path, "result.json"))]
        assert set(on_disk(trial)) == {max(scores), scores[-1]} and len(on_disk(trial)) <= 2
        assert logged_steps(trial) == sorted(set(logged_steps(trial)))
        assert "val/pass_k" not in trial.last_result


@pytest.mark.slow
def test_a_clone_resumes_from_the_other_trials_checkpoint_after_a_kill(tmp_path):
    class KillAtClone(tune.Callback):
        def on_trial_start(self, iteration, trials, trial, **info):
            if trial.checkpoint and not trial.checkpoint.path.startswith(trial.path) and not marker.exists():
                (tmp_path / "clone").write_text(json.dumps([trial.config, trial.checkpoint.path]))
                KillDriver(marker, trial.config["i"], 0)._maybe(trial, {"training_iteration": 0}, "save")
            elif marker.exists() and trial.config["i"] == json.loads((tmp_path / "clone").read_text())[0]["i"]:
                starts.append([dict(trial.config), trial.checkpoint.path, Path(trial.checkpoint.path).exists()])

    def run():
        mutations = {"rate": [1, 2, 30]}
        scheduler = PopulationBasedTraining("training_iteration", "val/pass_k", "max", 3, 0, mutations, synch=True)
        options = {"stop": {"training_iteration": 7}, "checkpoint_config": keeping(1, checkpoint_frequency=1)}
        config = {"i": 0, "rate": tune.grid_search([1, 30])}
        callbacks = [TrackingCallback(), KillAtClone()]
        return sweep(Counter, tmp_path, 1, callbacks, config=config, scheduler=scheduler, resume="AUTO", **options)

    marker, starts = tmp_path / "killed", []
    run_until_killed(run)
    run()
    assert [*json.loads((tmp_path / "clone").read_text()), True] in starts[:2]


def test_hyperband_pauses_and_resumes(tmp_path):
    config = {"i": tune.grid_search(list(range(8))), "rate": tune.sample_from(lambda config: config["i"] + 1)}
    options = {"config": config, "metric": "val/pass_k", "mode": "max", "checkpoint_config": keeping(1)}
    analysis = sweep(Counter, tmp_path, scheduler=HyperBandScheduler(max_t=9), **options)
    assert min(last_steps(analysis)) < max(last_steps(analysis)) == 9
    for trial, steps in zip(by_index(analysis), last_steps(analysis), strict=True):
        assert trial.last_result["val"]["pass_k"] == steps * trial.config["rate"]
        assert logged_steps(trial) == list(range(1, steps + 1))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["function", "class"])
def test_a_stopper_that_ends_the_sweep_loses_neither_the_last_checkpoint_nor_the_resume_point(tmp_path, kind):
    class StopAll(tune.Stopper):
        hit = False

        def __call__(self, trial_id, result):
            self.hit = result["training_iteration"] == 3
            return False

        def stop_all(self):
            return self.hit

    scores = [0.9, 0.1, 0.2, 0.3]
    trainable, keep = (
        (Counter, keeping(None, checkpoint_frequency=1))
        if kind == "class"
        else (scripted([vals(*scores)]), keeping(None))
    )
    options = {"config": {"i": 0, "scores": scores}, "stop": StopAll(), "checkpoint_config": keep}
    analysis = sweep(trainable, tmp_path, 1, [TrackingCallback(keep_overall=1)], **options)
    assert on_disk(analysis.trials[0]) == [1, 3]
    assert [one.score("val/pass_k") for one in raytrack.load(analysis).checkpoints()] == [0.9, 0.2]


def test_keep_overall_does_not_guess_a_mode(tmp_path):
    with pytest.raises(ValueError, match="metric and mode"):
        sweep(Counter, tmp_path, 1, [TrackingCallback(keep_overall=1)], metric="loss")


@pytest.mark.parametrize("retries", [0, 1])
def test_a_winner_whose_last_save_fails_gets_to_make_it_again(tmp_path, retries):
    class Preempted(Counter):
        def save_checkpoint(self, folder):
            if self.iteration == 2 and first_time(tmp_path / "failed"):
                raise RuntimeError("preempted")
            super().save_checkpoint(folder)

    for resume in [False, "AUTO+ERRORED"][: 2 - retries]:
        options = {
            "scheduler": raytrack.PassKScheduler(target=0.8),
            "checkpoint_config": keeping(1, checkpoint_frequency=1),
        }
        options |= {"config": {"scores": [0.1, 0.9]}, "max_failures": retries, "raise_on_failed_trial": False}
        analysis = sweep(Preempted, tmp_path, resume=resume, **options)
    assert (analysis.trials[0].status, on_disk(analysis.trials[0])) == ("TERMINATED", [2])


@pytest.mark.slow
@pytest.mark.parametrize("optuna", [False, True])
def test_a_searcher_that_was_stored_before_the_list_of_trials_catches_up(tmp_path, optuna):
    class KeepStale(tune.Callback):
        def on_trial_start(self, iteration, trials, trial, **info):
            if len(trials) == 1:
                shutil.copytree(
                    tmp_path / "sweep", tmp_path / "stale", ignore=shutil.ignore_patterns("exp*", "t*", "r*")
                )
            elif len(trials) == 2:
                KillDriver(tmp_path / "killed", 0, 0)._maybe(trial, {"training_iteration": 0}, "save")

    def run():
        options = {"config": {"i": 0, "x": tune.uniform(0, 1)}, "metric": "val/pass_k", "mode": "max", "resume": "AUTO"}
        options |= {"search_alg": OptunaSearch() if optuna else None, "num_samples": 3, "max_concurrent_trials": 1}
        return sweep(scripted([vals(0.1, 0.2)]), tmp_path, 1, [TrackingCallback(), KeepStale()], **options)

    run_until_killed(run)
    shutil.copytree(tmp_path / "stale", tmp_path / "sweep", dirs_exist_ok=True)
    assert last_steps(run()) == [2, 2, 2]
