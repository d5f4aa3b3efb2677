import time
from pathlib import Path

import numpy as np
import pytest

import raytrack
from raytrack import Evaluator, PassKHalvingScheduler, PassKScheduler, TrackingCallback
from tests.loops import (
    KillDriver,
    by_index,
    eventually,
    keeping,
    last_steps,
    on_disk,
    report,
    resumed_step,
    run_until_killed,
    scripted,
    sweep,
    vals,
)

pytestmark = pytest.mark.usefixtures("cluster")


def step_in(checkpoint):
    with checkpoint.as_directory() as folder:
        return int(Path(folder, "weights").read_text())


def after(marker, scores):
    def downstream(checkpoint):
        eventually(marker.exists)
        return {"val": {"math": np.float32(1) / scores[step_in(checkpoint) - 1]}}

    return downstream


def test_late_scores_join_their_own_step_and_a_failure_ends_nothing(tmp_path, said):
    def train(config):
        for step in range(1, 6):
            report(step, {"val": {"own": step}})
        (tmp_path / "done").touch()

    callback = TrackingCallback(evaluators=[after(tmp_path / "done", [4, 1, "fails", 2, 8])])
    analysis = sweep(
        train, tmp_path, 1, [callback], checkpoint_config=keeping(1, "val/math"), metric="val/math", mode="max"
    )
    assert on_disk(analysis.trials[0]) == [2, 5]
    experiment = raytrack.load(analysis)
    best = experiment.best("val/math")
    assert (best.metrics["val"], best.metrics["eval/staleness_steps"]) == ({"own": 2, "math": 1}, 3)
    assert best.metrics["eval/queue_seconds"] > 0
    assert experiment.history()["val/math"].to_pylist() == [0.25, 1, None, 0.5, 0.125]
    assert analysis.trials[0].metric_analysis["val/math"]["max"] == 1
    assert said("checkpoint_000002", "failed")


def test_a_full_backlog_skips_the_oldest_that_waits(tmp_path, said):
    def train(config):
        for step in range(1, 7):
            report(step, {})
        (tmp_path / "done").touch()

    evaluator = Evaluator(after(tmp_path / "done", [1] * 6), max_backlog=2)
    analysis = sweep(train, tmp_path, 1, [TrackingCallback(evaluators=[evaluator])])
    assert raytrack.load(analysis).history()["val/math"].to_pylist() == [1, None, None, None, 1, 1]
    assert len(said("skips the oldest")) == 1


@pytest.mark.slow
def test_pending_evaluations_run_again_after_a_restore(tmp_path):
    def run():
        evaluators = [after(tmp_path / "restored", [1, 2, 4, 8])]
        callbacks = [TrackingCallback(evaluators=evaluators), KillDriver(tmp_path / "killed", 0, 3)]
        return sweep(
            scripted([[{}] * 4]), tmp_path, 1, callbacks, checkpoint_config=keeping(1, "val/math"), resume="AUTO"
        )

    run_until_killed(run)
    (tmp_path / "restored").touch()
    analysis = run()
    assert raytrack.load(analysis).history()["val/math"].to_pylist() == [1, 0.5, 0.25, 0.125]
    assert on_disk(analysis.trials[0]) == [1, 4]


@pytest.mark.slow
@pytest.mark.parametrize(
    "scheduler", [PassKScheduler("late", target=0.5), PassKHalvingScheduler("late", max_t=400, reduction_factor=500)]
)
def test_schedulers_decide_on_late_scores(tmp_path, scheduler):
    def train(config):
        for step in range(resumed_step() + 1, 41):
            report(step, {}, save=step % 5 == 1)
            if (config["i"], step) == (2, 1):
                eventually(every_trial_is_scored)

    def every_trial_is_scored():
        rows = raytrack.load(tmp_path / "sweep").history().to_pylist()
        return len({row["trial_id"] for row in rows if row.get("late") is not None}) == 3

    def late(checkpoint):
        return {"late": checkpoint.config["i"] / 3 if type(scheduler) is PassKScheduler else -checkpoint.config["i"]}

    callbacks = [TrackingCallback(evaluators=[Evaluator(late, resources={"CPU": 0})])]
    analysis = sweep(train, tmp_path, 3, callbacks, scheduler=scheduler, max_concurrent_trials=1)
    assert last_steps(analysis) == [40, 40, 2]


def test_resources_that_can_never_be_met_are_an_error(tmp_path):
    callback = TrackingCallback(evaluators=[Evaluator(step_in, resources={"GPU": 512})])
    with pytest.raises(ValueError, match=r"'step_in' needs.*512"):
        sweep(scripted([[{}]]), tmp_path, 1, [callback])


def test_revalidation_overturns_a_lucky_score_and_names_a_tie(tmp_path):
    def rollout(checkpoint, n):
        rng = np.random.default_rng([checkpoint.step, time.time_ns()])
        return rng.random((100, n)) < truth[checkpoint.step - 1] if truth else np.ones((100, n))

    analysis = sweep(scripted([vals(0.9, 0.8, 0.7, 0.1)]), tmp_path)
    unchecked = raytrack.revalidate(analysis, None, finalists=0)
    assert (unchecked.checkpoint.step, unchecked.score, unchecked.rollouts_per_prompt) == (1, 0.9, 0)
    truth = [0.05, 0.4, 0.1, 1.0]
    winner = raytrack.revalidate(analysis, rollout, finalists=3)
    assert (winner.checkpoint.step, winner.rollouts_per_prompt, winner.tied_with) == (2, 64, ())
    assert winner.low < 1 - 0.6**4 < winner.high
    truth = None
    assert "a tie with " + by_index(analysis)[0].trial_id in str(raytrack.revalidate(analysis, rollout))
