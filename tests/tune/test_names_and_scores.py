import math
import shutil
import subprocess
import sys

import numpy as np
import pytest
from ray import tune

import raytrack
from raytrack import PassKScheduler, TrackingCallback, session
from tests.loops import Counter, by_index, keeping, last_steps, logged_steps, on_disk, scripted, sweep, vals

pytestmark = [pytest.mark.usefixtures("cluster"), pytest.mark.filterwarnings("ignore::DeprecationWarning")]


@pytest.mark.slow
def test_last_result_keeps_its_shape_through_a_retry_and_a_restore(tmp_path):
    reported = {"val/acc": 0.7, "t": {"step": 2}, "by_k": {3: (1, np.float32(2))}}

    def train(config):
        if not tune.get_checkpoint():
            tune.report(reported, checkpoint=tune.Checkpoint.from_directory(tmp_path / "weights"))
            raise RuntimeError("preempted")

    (tmp_path / "weights").mkdir()
    (tmp_path / "weights/model").write_text("w")
    for resume in (False, True):
        options = {"keep_checkpoints_num": 1, "checkpoint_score_attr": "val/acc", "resume": resume}
        last = sweep(train, tmp_path, max_failures=1, **options).trials[0].last_result
        assert repr({key: last[key] for key in reported}) == repr(reported)
        assert "val" not in last and "t/step" not in last


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "forms"),
    [
        (
            "val/math/pass@4",
            [
                lambda score: {"val": {"math/pass@4": score}},
                lambda score: {"val/math/pass@4": score},
                lambda score: {"val": {"math": {"pass@4": score}}},
            ],
        ),
        ("by_k/1", [lambda score: {"by_k": [0.1, score]}, lambda score: {"by_k": {1: score}}]),
        ("a/b", [lambda score: {"a/b": score, "a": {"b": 2}}]),
    ],
)
def test_retention_the_scheduler_and_best_read_a_name_alike(tmp_path, said, recwarn, name, forms):
    train = scripted([[form(score) for score in (0.1, 0.5, 0.2, 0.3, 0.4)] for form in forms])
    scheduler = PassKScheduler(name, patience=2)
    analysis = sweep(train, tmp_path, len(forms), checkpoint_config=keeping(1, name), scheduler=scheduler)
    assert [on_disk(trial) for trial in analysis.trials] == [[2, 4]] * len(forms)
    assert raytrack.load(analysis).best(name).score(name) == 0.5
    assert len(said("['a/b'] and ['a']['b']")) == (name == "a/b")


def test_odd_scores_rank_last_with_one_warning_and_nothing_is_overwritten(tmp_path, said):
    scores = [0.3, 0.1, None, "high", np.zeros(50), math.nan, 0.1, 0.9]
    train = scripted([[{"loss": score} for score in scores]], fail_at=6, log=tmp_path / "log")
    analysis = sweep(train, tmp_path, keep_checkpoints_num=2, checkpoint_score_attr="min-loss", max_failures=1)
    assert on_disk(analysis.trials[0]) == [2, 7, 8]
    assert logged_steps(analysis.trials[0]) == list(range(1, 9))
    assert raytrack.load(analysis).best("loss", "min").step == 7
    assert len(said("unscored")) == 1


def test_no_checkpoint_inherits_a_score(tmp_path, said):
    train = scripted([vals(*[None if step % 5 else 0.5 for step in range(1, 15)])], saves=lambda step: step % 3 == 0)
    experiment = raytrack.load(sweep(train, tmp_path, checkpoint_config=keeping(2)))
    assert [(one.step, one.score("val/pass_k")) for one in experiment.checkpoints()] == [(9, None), (12, None)]
    assert len(said("validated", "were not saved")) == 1


def test_a_misspelt_score_is_named_at_once_and_deletes_nothing(tmp_path, said):
    class Listen(tune.Callback):
        def on_trial_result(self, **info):
            assert said("val/pas_k", "'val/pass_k'")

    options = {"checkpoint_config": keeping(1, "val/pas_k"), "callbacks": [TrackingCallback(), Listen()]}
    assert on_disk(sweep(scripted([vals(0.9, 0.1, 0.2)]), tmp_path, **options).trials[0]) == [1, 2, 3]


@pytest.mark.parametrize("options", [{"metric": "pass_k", "mode": "max"}, {"scheduler": PassKScheduler("val/passk")}])
def test_a_misspelt_metric_ends_the_sweep_after_its_first_trial(tmp_path, options):
    with pytest.raises(ValueError, match="Nearest names: 'val/pass_k'"):
        sweep(scripted([vals(None, 0.5)] * 50), tmp_path, 50, max_concurrent_trials=1, **options)
    assert len(raytrack.load(tmp_path / "sweep").history()) == 2


@pytest.mark.slow
def test_with_a_tuner_the_results_open_moved_and_without_raytrack(tmp_path):
    train = scripted([vals(0.9, 0.3, None), vals(0.5, 0.6, None)], saves=lambda step: step < 3)
    results = tune.Tuner(
        train,
        param_space={"i": tune.grid_search([0, 1])},
        tune_config=tune.TuneConfig(metric="val/pass_k", mode="max", scheduler=PassKScheduler(target=1)),
        run_config=tune.RunConfig("sweep", str(tmp_path), callbacks=[TrackingCallback()], checkpoint_config=keeping(1)),
    ).fit()
    assert raytrack.load(results).best("val/pass_k").config == {"i": 0}

    moved = shutil.move(tmp_path / "sweep", tmp_path / "moved")
    best = raytrack.load(moved).best("val/pass_k")
    assert (best.step, best.metrics["val"]) == (1, {"pass_k": 0.9, "k": 4})
    code = f"""
import sys; sys.modules["raytrack"] = None
from ray import tune
grid = tune.ResultGrid(tune.ExperimentAnalysis({str(moved)!r}))
print(grid.get_best_result("val/pass_k", "max", scope="all").best_checkpoints[-1][0].path)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == best.checkpoint.path


def test_a_class_trainable_and_restore_from_its_checkpoint(tmp_path):
    options = {"checkpoint_config": keeping(1, checkpoint_frequency=1), "stop": {"training_iteration": 4}}
    config = {"scores": [0.3, 0.9, math.nan, 0.2]}
    first = sweep(Counter, tmp_path / "first", config=config, **options)
    assert on_disk(first.trials[0]) == [2, 4]
    best = raytrack.load(first).best("val/pass_k")
    second = sweep(Counter, tmp_path / "second", config=config, restore=best.path, **options)
    assert (on_disk(second.trials[0]), on_disk(first.trials[0])) == ([4, 6], [2, 4])


@pytest.mark.slow
def test_session_report_stores_numbers_and_fails_only_the_trial_with_a_bad_key(tmp_path):
    def train(config):
        loop = {}
        loop["itself"] = loop
        if config["i"] == 0:
            import torch

            timer = raytrack.Timer()
            timer.record("policy/rollout", 2)
            session.report({"a": torch.tensor(2), "b": np.float32(0.5), "c": math.inf}, timer=timer)
        else:
            session.report({"val": {("x", 1): 0}} if config["i"] == 1 else loop)

    analysis = sweep(train, tmp_path, 3, raise_on_failed_trial=False)
    good, tuple_key, circular = by_index(analysis)
    assert last_steps(analysis) == [1, 0, 0]
    assert "('x', 1)" in str(tuple_key.get_error()) and "['itself']" in str(circular.get_error())
    row = raytrack.load(analysis).history(trials=[good.trial_id]).to_pylist()[0]
    assert [row[name] for name in ("a", "b", "c", "timing/policy/rollout/mean")] == [2, 0.5, math.inf, 2]


def test_a_second_run_into_the_same_folders_overwrites_nothing(tmp_path):
    options = {"trial_dirname_creator": lambda trial: "trial", "checkpoint_config": keeping(1)}
    first = sweep(scripted([vals(0.9, 0.1)]), tmp_path, **options)
    second = sweep(scripted([vals(0.1, 0.2, 0.3)]), tmp_path, **options)
    assert (on_disk(first.trials[0]), on_disk(second.trials[0])) == ([1, 2], [3])
    assert raytrack.load(second).best("val/pass_k").step == 3
