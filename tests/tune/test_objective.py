"""One meaning of "best", also beside Ray's other schedulers and stoppers."""

import numpy as np
import pytest
from ray import tune
from ray.tune.schedulers import ASHAScheduler, HyperBandForBOHB, ResourceChangingScheduler
from ray.tune.search import Searcher
from ray.tune.stopper import TrialPlateauStopper

import raytrack
from raytrack import Evaluator, PassKHalvingScheduler, PassKScheduler, TrackingCallback, score_rollouts, session
from raytrack.results.experiment import open_sweep
from tests.loops import (
    Counter,
    KillDriver,
    eventually,
    keeping,
    last_steps,
    on_disk,
    report,
    run_until_killed,
    scripted,
    sweep,
    vals,
)

pytestmark = pytest.mark.usefixtures("cluster")


def test_the_sweeps_mode_ranks_checkpoints_finalists_and_best(tmp_path, said):
    train = scripted([[{"loss": loss} for loss in (0.1, 0.2, 0.8, 0.9)]])
    analysis = sweep(train, tmp_path, metric="loss", mode="min", checkpoint_config=keeping(2, "loss"))
    assert on_disk(analysis.trials[0]) == [1, 2, 4] and said("disagree on 'loss'")
    assert raytrack.load(analysis).best("loss").step == 1
    winner = raytrack.revalidate(analysis, lambda one, n: np.full((9, n), one.step > 1), "loss", k=1, finalists=2)
    assert [one.checkpoint.step for one in (winner, *winner.others)] == [2, 1]
    assert raytrack.load(analysis).best("loss").step == 2


@pytest.mark.parametrize(
    "options",
    [
        {"metric": "loss", "mode": "max"},
        {"mode": "max"},
        {"scheduler": PassKScheduler("loss", mode="max")},
        {"scheduler": ASHAScheduler(metric="loss", mode="max")},
    ],
)
def test_an_order_of_min_with_a_mode_of_max_is_refused_before_any_trial(tmp_path, options):
    lowest = keeping(1, "loss", checkpoint_score_order="min")
    with pytest.raises(ValueError, match="disagree on 'loss'"):
        sweep(scripted([[{"loss": 1}]]), tmp_path, checkpoint_config=lowest, **options)
    assert not list(tmp_path.glob("sweep/*/journal/*"))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"mode": "min"}, {"scheduler": ASHAScheduler(metric="loss", mode="min")}])
def test_rays_default_order_yields_to_a_mode_of_min(tmp_path, options):
    train = scripted([[{"loss": loss} for loss in (0.1, 0.8, 0.9)]])
    analysis = sweep(train, tmp_path, checkpoint_config=keeping(1, "loss"), **options)
    assert on_disk(analysis.trials[0]) == [1, 3] and raytrack.load(analysis).best("loss").step == 1


@pytest.mark.slow
def test_a_sweep_that_was_stored_with_both_modes_resumes_under_min(tmp_path, monkeypatch):
    def run():
        train = scripted([[{"loss": loss} for loss in (0.1, 0.5, 0.9, 0.8)]], fail_at=3, log=tmp_path / "log")
        lowest = keeping(1, "loss", checkpoint_score_order="min")
        options = {"metric": "loss", "mode": "max", "resume": "AUTO+ERRORED", "raise_on_failed_trial": False}
        return sweep(train, tmp_path, checkpoint_config=lowest, **options)

    with monkeypatch.context() as release:
        release.setattr("raytrack.tune.resume.opening.settle_score_order", lambda run, previous: None)
        run()
    assert on_disk(run().trials[0]) == [1, 4]


@pytest.mark.slow
def test_a_k_that_grows_with_the_plans_rollouts_is_an_error_and_reaches_no_target(tmp_path):
    def train(config):
        for step in range(1, 11):
            rollouts = session.validation_rollouts(step, 4)
            session.report({"val": score_rollouts([[0] * (rollouts - 1) + [rollouts > 4]])})

    analysis = sweep(
        train, tmp_path, scheduler=PassKHalvingScheduler(max_t=10, target=0.9), raise_on_failed_trial=False
    )
    assert "has k=8" in str(analysis.trials[0].get_error()) and open_sweep(analysis).trials[0].state.stop is None


def test_a_k_that_changes_within_a_trial_ends_the_sweep(tmp_path):
    train = scripted([[{"val": {"pass_k": 0.1 * k, "k": k}} for k in (4, 8)]])
    with pytest.raises(tune.TuneError, match="had k=4 and now has k=8"):
        sweep(train, tmp_path, scheduler=PassKScheduler(target=0.7))


def test_a_late_score_records_no_stop_for_a_trial_that_has_finished(tmp_path):
    class Mark(tune.Callback):
        def on_trial_complete(self, **info):
            (tmp_path / "finished").touch()

    def late(checkpoint):
        eventually((tmp_path / "finished").exists)
        return {"late": 1}

    callbacks = [TrackingCallback(evaluators=[Evaluator(late, resources={"CPU": 0})]), Mark()]
    analysis = sweep(scripted([[{}]]), tmp_path, 1, callbacks, scheduler=PassKScheduler("late", target=0.5))
    assert raytrack.load(analysis).best("late").step == 1 and not open_sweep(analysis).trials[0].state.decisions


@pytest.mark.slow
def test_bohbs_searcher_gets_the_budget_that_its_scheduler_adds(tmp_path):
    class Listening(Searcher):
        def suggest(self, trial_id):
            return {}

        def on_trial_result(self, trial_id, result):
            budgets.append(result["hyperband_info"])

        def on_trial_complete(self, trial_id, *args, **kwargs):
            pass

        on_pause = on_unpause = save = on_trial_complete

    budgets = []
    options = {"config": {}, "metric": "val/pass_k", "mode": "max"}
    sweep(Counter, tmp_path, scheduler=HyperBandForBOHB(max_t=4, reduction_factor=5), search_alg=Listening(), **options)
    assert budgets == [{}, {}, {}, {"budget": 4}]


@pytest.mark.slow
def test_patience_inside_resource_changing_scheduler_survives_a_kill(tmp_path):
    def run():
        scheduler = ResourceChangingScheduler(PassKScheduler(patience=3), resources_allocation_function=lambda *_: None)
        callbacks = [TrackingCallback(), KillDriver(tmp_path / "killed", 0, 3)]
        options = {"scheduler": scheduler, "resume": "AUTO", "reuse_actors": False}
        return sweep(scripted([vals(0.9, *[0.1] * 8)]), tmp_path, 1, callbacks, **options)

    run_until_killed(run)
    analysis = run()
    assert last_steps(analysis) == [4] and len(open_sweep(analysis).trials[0].state.decisions) == 1


@pytest.mark.slow
def test_a_plateau_stopper_takes_a_metric_that_comes_every_third_step(tmp_path):
    stopper = TrialPlateauStopper("val/pass_k", num_results=2, grace_period=2, metric_threshold=0.4, mode="max")
    assert last_steps(sweep(scripted([vals(*[None, None, 0.5] * 4)]), tmp_path, stop=stopper, time_budget_s=300)) == [6]


def test_a_trial_with_another_k_stops_the_sweep_which_then_resumes(tmp_path):
    def run():
        def train(config):
            k = int((tmp_path / "k").read_text()) if config["i"] else 2
            report(1, {"val": score_rollouts([1, 0, 0, 1], rollouts_per_prompt=4, k=k)})

        return sweep(train, tmp_path, 3, resume="AUTO", max_concurrent_trials=1)

    (tmp_path / "k").write_text("4")
    with pytest.raises(tune.TuneError, match=r"k=4 in trial \w+ and k=2"):
        run()
    (tmp_path / "k").write_text("2")
    assert [one.score("val/k") for one in raytrack.load(run()).checkpoints()] == [2, 2, 2]
