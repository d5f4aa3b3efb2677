"""What a resume does with settings that have changed."""

import shutil
from pathlib import Path

import pytest
from ray import tune

import raytrack
from raytrack import TrackingCallback
from tests.loops import (
    KillDriver,
    by_index,
    keeping,
    last_steps,
    notes,
    on_disk,
    run_until_killed,
    scripted,
    sweep,
    vals,
)

pytestmark = pytest.mark.usefixtures("cluster")

FAILS = {"raise_on_failed_trial": False, "max_concurrent_trials": 1}


def test_a_new_limit_retries_and_stop_apply_to_old_and_new_trials(tmp_path, said):
    train = scripted([vals(*range(1, 8))] * 2, fail_at=3, log=tmp_path / "log")
    sweep(train, tmp_path, 2, checkpoint_config=keeping(1), fail_fast=True, **FAILS)
    changes = {"checkpoint_config": keeping(3), "max_failures": 1, "stop": {"training_iteration": 6}}
    analysis = sweep(train, tmp_path, 2, resume="AUTO+ERRORED", **changes)
    assert [on_disk(trial) for trial in by_index(analysis)] == [[4, 5, 6]] * 2 and said("num_to_keep from 1 to 3")


@pytest.mark.slow
def test_a_smaller_budget_says_how_many_go_and_omitted_settings_stay(tmp_path, said):
    train = scripted([vals(*range(7, 0, -1))] * 2)
    sweep(train, tmp_path, 2, checkpoint_config=keeping(None))
    analysis = sweep(train, tmp_path, callbacks=[TrackingCallback(keep_overall=3)], config=None, resume=True)
    assert sorted(step for trial in analysis.trials for step in on_disk(trial)) == [1, 1, 2]
    assert said("keep_overall=3", "deletes 11 of the 14")


@pytest.mark.slow
@pytest.mark.parametrize("again", [None, keeping(1, "loss")])
def test_a_resume_that_leaves_out_the_mode_still_keeps_the_lowest(tmp_path, again):
    train = scripted([[{"loss": loss} for loss in (0.1, 0.5, 0.9, 0.8)]], fail_at=3, log=tmp_path / "log")
    sweep(train, tmp_path, metric="loss", mode="min", checkpoint_config=keeping(1, "loss"), **FAILS)
    analysis = sweep(train, tmp_path, checkpoint_config=again, resume="AUTO+ERRORED")
    assert on_disk(analysis.trials[0]) == [1, 4] and raytrack.load(analysis).best("loss").step == 1


@pytest.mark.slow
def test_a_resume_onto_a_new_score_says_that_the_old_checkpoints_can_go(tmp_path, said):
    train = scripted([[*vals(2, 1), {"new": 1}]], fail_at=3, log=tmp_path / "log")
    sweep(train, tmp_path, checkpoint_config=keeping(1), **FAILS)
    sweep(train, tmp_path, checkpoint_config=keeping(1, "new"), resume="AUTO+ERRORED")
    assert said("None of the 2 checkpoints", "'new'", "can be deleted")


def test_what_cannot_change_is_named_and_more_samples_are_run(tmp_path):
    def run(grid=(0,), **options):
        config = {"i": tune.grid_search(list(grid)), "note": options.pop("note", "old")}
        return sweep(scripted([vals(1)] * 2), tmp_path, config=config, resume="AUTO", **options)

    run(num_samples=3)
    with pytest.raises(ValueError, match="search space of 'i'"):
        run(grid=(1,))
    with pytest.raises(ValueError, match="num_samples from 3 to 2"):
        run(num_samples=2)
    with pytest.raises(ValueError, match="the config's 'note' from 'old' to 'new'"):
        run(num_samples=4, note="new")
    assert last_steps(run(num_samples=4)) == [1] * 4


def test_a_tuners_constants_cannot_change_but_may_grow_and_may_be_objects(tmp_path):
    def fit(**changes):
        space = {"i": 0, "lr": 0.1, "data": Path("a"), "model": object(), "hooks": [{"on_step": lambda: 0}]}
        run = tune.RunConfig("sweep", str(tmp_path), verbose=0)
        return raytrack.fit_or_resume(tune.Tuner(scripted([vals(1)]), param_space=space | changes, run_config=run))

    fit()
    for name, value in (("lr", 0.2), ("data", Path("b")), ("new", 1)):
        with pytest.raises(ValueError, match=f"a resume cannot change the config's '{name}'"):
            fit(**{name: value})
    assert sorted(result.config["lr"] for result in fit(lr=tune.grid_search([0.1, 0.2]))) == [0.1, 0.2]


@pytest.mark.slow
def test_the_results_of_a_resume_after_a_crash_name_only_checkpoints_that_exist(tmp_path):
    def fit():
        callbacks = [TrackingCallback(keep_overall=1), KillDriver(tmp_path / "killed", 1, 3, after="result")]
        tuner = tune.Tuner(
            scripted([vals(1, 2, 3), vals(4, 5, 6, 0), vals(0, 0)]),
            param_space={"i": tune.grid_search([0, 1, 2])},
            tune_config=tune.TuneConfig(max_concurrent_trials=1, reuse_actors=True),
            run_config=tune.RunConfig(
                "sweep", str(tmp_path), checkpoint_config=keeping(None), callbacks=callbacks, verbose=0
            ),
        )
        return raytrack.fit_or_resume(tuner)

    def named(results):
        checkpoints = [checkpoint for result in results for checkpoint, _ in result.best_checkpoints]
        checkpoints += [result.checkpoint for result in results if result.checkpoint]
        return {Path(checkpoint.path) for checkpoint in checkpoints}

    run_until_killed(fit)
    assert named(fit()) == set(tmp_path.glob("sweep/*/checkpoint_*"))
    (best,) = tmp_path.glob("sweep/*/checkpoint_*")
    shutil.rmtree(best)
    assert named(fit()) == set()


@pytest.mark.slow
def test_a_restarted_trials_old_checkpoints_come_under_the_limit(tmp_path):
    def run(scores, resume):
        train = scripted([vals(*scores)], fail_at=4, log=tmp_path / "log")
        options = {"checkpoint_config": keeping(None), "resume": resume, **FAILS}
        return sweep(train, tmp_path, 1, [TrackingCallback(keep_overall=2)], **options)

    run([0.3, 0.2, 0.1, 0], False)
    assert len(list(tmp_path.glob("sweep/*/checkpoint_*"))) == 3
    analysis = run([0.9, 0.8, 0.1, 0], "AUTO+RESTART_ERRORED")
    assert len(list(tmp_path.glob("sweep/*/checkpoint_*"))) == 2 and on_disk(analysis.trials[0]) == [1, 2]


def test_trials_that_a_stopper_halted_go_on_only_when_it_changes(tmp_path):
    class HaltAt(tune.Stopper):
        def __init__(self, step):
            self.step, self.hit = step, False

        def __call__(self, trial_id, result):
            self.hit |= result["training_iteration"] == self.step
            return False

        def stop_all(self):
            return self.hit

    train = scripted([vals(1, 2, 3, 4)] * 2, log=tmp_path / "log")
    steps = [last_steps(sweep(train, tmp_path, 2, stop=HaltAt(step), resume="AUTO", **FAILS)) for step in (2, 2, 9)]
    assert steps == [[2], [2], [4, 4]] and len(notes(tmp_path / "log")) == 8


def test_one_call_starts_a_sweep_or_resumes_it(tmp_path):
    def fit(name="sweep", keep=None):
        train = scripted([vals(1, 2, 3)], fail_at=3, log=tmp_path / "log")
        run = tune.RunConfig(name, str(tmp_path), checkpoint_config=keeping(keep, None), verbose=0)
        return raytrack.fit_or_resume(tune.Tuner(train, param_space={"i": 0}, run_config=run))

    assert [len(fit(keep=keep).errors) for keep in (1, None, None)] == [1, 0, 0]
    assert len(list(tmp_path.glob("sweep/*/checkpoint_*"))) == 2
    assert notes(tmp_path / "log") == [[0, 1], [0, 2], [0, 3]]
    with pytest.raises(ValueError, match="Give RunConfig a name"):
        fit(None)


def test_two_experiments_in_one_call_are_refused(tmp_path):
    experiments = [tune.Experiment(name, scripted([]), storage_path=str(tmp_path)) for name in "ab"]
    with pytest.raises(ValueError, match="concurrent=False"):
        tune.run_experiments(experiments, callbacks=[TrackingCallback()], verbose=0)


def test_a_restore_through_ray_client_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("ray.util.client.ray.is_connected", lambda: True)
    with pytest.raises(RuntimeError, match="ray://"):
        raytrack.restore(tmp_path, scripted([]))
