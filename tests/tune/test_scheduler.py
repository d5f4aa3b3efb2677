import math
import time

import pytest
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch

import raytrack
from raytrack import PassKHalvingScheduler, PassKScheduler, score_rollouts
from tests.loops import by_index, keeping, last_steps, on_disk, report, scripted, sweep, vals

pytestmark = pytest.mark.usefixtures("cluster")


def test_target_patience_and_collapse_on_sparse_validations(tmp_path, said):
    def every_fifth(*scores):
        return [{"loss": 1, **one} for score in scores for one in vals(None, None, None, None, score)]

    reports = [
        vals(0.4, math.nan, 0.65, 0.9),
        vals(0.6, 0.9),
        every_fifth(0.3, 0.2, 0.2, 0.3, 0.5),
        vals(0.2, 0, 0, 0),
        vals(0, 0.1, 0, 0, 0),
    ]
    options = {"metric": "val/pass_k", "mode": "max", "checkpoint_config": keeping(1)}
    analysis = sweep(scripted(reports), tmp_path, 5, scheduler=PassKScheduler(target=0.6, patience=3), **options)
    assert last_steps(analysis) == [3, 1, 20, 3, 4]
    assert on_disk(by_index(analysis)[0]) == [3]
    assert [len(said("Stopping", cause)) for cause in ("target", "patience", "collapsed")] == [2, 1, 2]


def test_it_needs_no_callback_and_a_retry_counts_no_validation_twice(tmp_path):
    train = scripted([vals(0.5, None, 0.1, 0.1, 0.1, 0.1)], lambda step: step == 1, fail_at=5, log=tmp_path / "log")
    options = {"metric": "val/pass_k", "mode": "max", "callbacks": [], "max_failures": 1}
    assert last_steps(sweep(train, tmp_path, scheduler=PassKScheduler(patience=3), **options)) == [5]


@pytest.mark.slow
def test_stop_experiment_keeps_the_winner_with_a_sibling_in_mid_step(tmp_path):
    def train(config):
        report(1, vals(0.1)[0])
        if config["i"] == 1:
            (tmp_path / "busy").touch()
            time.sleep(300)
        while not (tmp_path / "busy").exists():
            time.sleep(0.1)
        report(2, vals(0.9)[0])

    scheduler = PassKScheduler(target=0.8, stop_experiment=True)
    analysis = sweep(train, tmp_path, 6, scheduler=scheduler, checkpoint_config=keeping(1), max_concurrent_trials=2)
    assert last_steps(analysis) == [2, 1]
    assert [on_disk(trial) for trial in by_index(analysis)] == [[2], [1]]


def test_a_stop_on_pass_k_with_k_of_one_is_an_error(tmp_path):
    train = scripted([[{"val": score_rollouts([1, 0], rollouts_per_prompt=1)}]])
    with pytest.raises(tune.TuneError, match=r"val/accuracy.*more rollouts"):
        sweep(train, tmp_path, scheduler=PassKScheduler(target=0.9))


@pytest.mark.slow
def test_confidence_waits_for_evidence_and_asks_for_more_rollouts(tmp_path):
    def train(config):
        for step in range(1, 30):
            asked = raytrack.session.validation_rollouts(step, 8)
            report(step, {"val": {"pass_k": 0.62, "pass_k_se": 0.08 / asked**0.5}, "asked": asked}, save=False)

    analysis = sweep(train, tmp_path, scheduler=PassKScheduler(target=0.6, confidence=0.95))
    asked = raytrack.load(analysis).history()["asked"].to_pylist()
    assert 2 < len(asked) < 12 and asked[:2] == [8, 32]


@pytest.mark.slow
@pytest.mark.parametrize("limit", [None, 2])
def test_optuna_and_asha_take_sparse_validations(tmp_path, limit):
    def train(config):
        for step, metrics in enumerate(vals(None, config["x"], None), 1):
            report(step, metrics, save=False)

    search = OptunaSearch(seed=0)
    options = {"metric": "val/pass_k", "mode": "max", "num_samples": 3, "config": {"x": tune.uniform(0, 1)}}
    sweep(train, tmp_path, search_alg=search, max_concurrent_trials=limit, scheduler=ASHAScheduler(), **options)
    assert [trial.value for trial in search._ot_study.trials] == [t.params["x"] for t in search._ot_study.trials]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: PassKScheduler(stop_experiment=True), "target"),
        (lambda: PassKScheduler(confidence=0.95), "target"),
        (lambda: PassKScheduler(target=0.5, confidence=95), "confidence"),
        (lambda: PassKScheduler(target=80), "0 to 1"),
        (lambda: PassKScheduler(target=math.nan), "finite"),
        (lambda: PassKScheduler(patience=0), "patience"),
        (lambda: PassKScheduler(mode="min"), "higher"),
        (lambda: PassKHalvingScheduler(max_t=5, grace_period=6), "grace_period"),
        (lambda: PassKHalvingScheduler(max_t=5, reduction_factor=1), "reduction_factor"),
        (lambda: raytrack.TrackingCallback(keep_overall=0), "keep_overall"),
    ],
)
def test_contradictory_options_fail_in_the_constructor(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()
