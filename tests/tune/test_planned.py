"""``plan_sweep``, waiting at a rung, and extending a sweep."""

import os
import signal
import time
from pathlib import Path

import pytest
from ray import tune
from ray.tune.schedulers import ASHAScheduler

import raytrack
from raytrack import PassKHalvingScheduler, TrackingCallback, session
from raytrack.results.experiment import open_sweep
from raytrack.scheduling import pausing
from tests.cli.test_commands import run as command
from tests.loops import (
    eventually,
    first_time,
    last_steps,
    logged_steps,
    note,
    notes,
    report,
    resumed_step,
    run_until_killed,
    sweep,
    vals,
)
from tests.tune.hearing import NoteResults

pytestmark = pytest.mark.usefixtures("cluster")
SPACE = {"lr": tune.loguniform(1e-4, 1), "kind": tune.choice([len, max])}


def following_the_plan(log, saves=True):
    def train(config):
        note(f"{log}.starts", os.getpid())
        for step in range(resumed_step() + 1, 100):
            rollouts = session.validation_rollouts(step, 8, k=4)
            note(log, config["lr"], step, rollouts)
            report(step, vals(config["lr"] if rollouts else None)[0], saves and bool(rollouts))

    return train


class KillAtTrial(tune.Callback):
    def __init__(self, marker, number):
        self.marker, self.number = marker, number

    def on_trial_start(self, iteration, trials, trial, **info):
        if len(trials) >= self.number and first_time(self.marker):
            os.kill(os.getpid(), signal.SIGKILL)


def test_a_plan_keeps_its_budget_through_a_crash_learns_and_is_extended(tmp_path):
    def run(budget=4.6, root=tmp_path, max_t=10):
        plan = raytrack.plan_sweep(budget, max_t)
        callbacks = [TrackingCallback(), KillAtTrial(tmp_path / "killed", 4)]
        options = {"config": SPACE, "resume": "AUTO", "max_concurrent_trials": 1, **plan}
        return plan, sweep(following_the_plan(root / "log"), root, callbacks=callbacks, **options)

    run_until_killed(run)
    plan, analysis = run()
    rates, log = [trial.config["lr"] for trial in analysis.trials], notes(tmp_path / "log")
    assert len(set(rates)) == plan.num_samples == 16 and min(rates[-4:]) > 0.01
    assert len(log) / 10 + sum(rollouts / 8 for *_, rollouts in log) / 9 / 20 + 0.2 == pytest.approx(plan.cost)
    assert sorted(rate for rate, step, _ in log if step == 10) == sorted(rates)[-2:]
    assert len({pid for (pid,) in notes(tmp_path / "log.starts")}) == 2  # One process before the crash, and one after.
    first, last = (command("why", tmp_path / "sweep", analysis.trials[at].trial_id) for at in (0, -1))
    assert "Try: drawn at random" in first and "lr matters most" in last

    (tmp_path / "whole").mkdir()
    assert sorted(trial.config["lr"] for trial in run(root=tmp_path / "whole")[1].trials) == sorted(rates)

    plan, analysis = run(budget=5.5, max_t=20)
    steps = [trial.last_result["training_iteration"] for trial in analysis.trials]
    assert len(steps) > 16 and max(steps) == 20
    assert len(notes(tmp_path / "log")) == sum(steps) <= 5.5 * 20


@pytest.mark.slow
def test_a_larger_budget_lets_a_new_trial_win_and_one_too_small_for_that_is_refused(tmp_path):
    def run(budget, bonus):
        def train(config):
            for step in range(resumed_step() + 1, 11):
                report(step, vals(config["lr"] / 10 + float((tmp_path / "bonus").read_text()))[0])

        (tmp_path / "bonus").write_text(str(bonus))
        options = {"config": {"lr": SPACE["lr"]}, "resume": "AUTO", "max_concurrent_trials": 1}
        analysis = sweep(train, tmp_path, **options, **raytrack.plan_sweep(budget, 10, finalists=0))
        return [(one.last_result["training_iteration"], one.last_result["val"]["pass_k"]) for one in analysis.trials]

    first = run(2.5, 0)
    with pytest.raises(ValueError, match=r"budget from 2.5 to 3\. To train one more trial to its end.* needs 3\.\d"):
        run(3, 0.5)
    with pytest.raises(ValueError, match=r"budget from 2.5 to 2\. To train its trials"):
        run(2, 0.5)
    extended = run(4, 0.5)
    assert max(extended)[0] == 10 and max(extended)[1] > 0.5 and {*first} < {*extended}
    assert sum(steps for steps, _ in extended) <= 40 and sorted(run(4, 0.5)) == sorted(extended)


@pytest.mark.slow
def test_a_loop_that_cannot_pause_is_stopped_at_the_budget(tmp_path, said):
    options = {"config": {"lr": SPACE["lr"]}, "max_concurrent_trials": 1, **raytrack.plan_sweep(3, 10)}
    sweep(following_the_plan(tmp_path / "log", saves=False), tmp_path, **options)
    steps = [step for _, step, _ in notes(tmp_path / "log")]
    assert steps.count(10) == 2 and len(steps) <= 30 and said("spent its budget")


@pytest.mark.slow
def test_an_actor_that_is_starting_is_not_thrown_away_for_one_that_falls_idle(tmp_path):
    class Slow(tune.Trainable):
        def setup(self, config):
            note(tmp_path / "starts", os.getpid())
            time.sleep(0 if first_time(tmp_path / "quick") else 2)

        def reset_config(self, config):
            return True

        def step(self):
            time.sleep(0.2)
            return {"val": {"pass_k": self.config["lr"]}}

        def save_checkpoint(self, folder):
            return {}

        def load_checkpoint(self, state):
            pass

    analysis = sweep(Slow, tmp_path, config={"lr": SPACE["lr"]}, **raytrack.plan_sweep(8, 10))
    used = {row["pid"] for trial in analysis.trials for row in notes(Path(trial.path, "result.json"))}
    assert len(used) == 2 and used == {pid for (pid,) in notes(tmp_path / "starts")}


def counting(log, scores, steps=9, before_first=lambda config: None):
    def train(config):
        note(log, config["i"], resumed_step())
        before_first(config)
        for step in range(resumed_step() + 1, steps + 1):
            report(step, vals(scores[config["i"]])[0])

    return train


def actions(analysis):
    return [[one.action for one in trial.state.decisions] for trial in open_sweep(analysis).trials]


@pytest.mark.slow
def test_no_trial_is_paused_when_none_needs_its_place_and_its_wait_is_not_billed_as_training(tmp_path):
    def stagger(config):
        eventually(lambda: len(notes(tmp_path / "log")) >= 3)
        if config["i"] == 2:
            eventually(lambda: [0, 1] in notes(tmp_path / "heard"))
            time.sleep(1.5)  # The first trial now waits at the rung, and this is the time that its bill must show.

    train = tune.with_resources(counting(tmp_path / "log", [0.1, 0.8, 0.9], before_first=stagger), {"CPU": 0.5})
    callbacks = [TrackingCallback(), NoteResults(tmp_path / "heard")]
    analysis = sweep(train, tmp_path, 3, callbacks, scheduler=PassKHalvingScheduler(max_t=3))
    assert last_steps(analysis) == [1, 3, 3] and len(notes(tmp_path / "log")) == 3
    assert actions(analysis)[0] == ["wait", "stop"]
    assert raytrack.load(analysis).costs()["other_seconds"][0].as_py() > 1


@pytest.mark.slow
def test_a_leader_trains_on_when_a_restart_costs_more(tmp_path, monkeypatch):
    monkeypatch.setattr(pausing, "_CHEAP_RESTART", 0.5)
    train = counting(tmp_path / "log", [0.9, 0.1, 0.2, 0.3], before_first=lambda config: time.sleep(1))
    scheduler = PassKHalvingScheduler(max_t=4, grace_period=3)
    analysis = sweep(train, tmp_path, 4, scheduler=scheduler, max_concurrent_trials=1)
    assert actions(analysis)[0][0] == "continue" and notes(tmp_path / "log").count([0, 3]) == 0
    assert "a restart takes" in command("why", tmp_path / "sweep", analysis.trials[0].trial_id)


@pytest.mark.slow
def test_a_larger_max_t_carries_the_leaders_on_and_other_changes_are_refused(tmp_path, said):
    def run(steps, **options):
        train = counting(tmp_path / "log", [0.6, 0.7, 0.8, 0.1, 0.2, 0.3], steps)
        scheduler = PassKHalvingScheduler(**{"grace_period": 1, "reduction_factor": 2, **options})
        return sweep(train, tmp_path, 6, scheduler=scheduler, resume="AUTO", max_concurrent_trials=1)

    assert last_steps(run(2, max_t=2)) == [2, 2, 2, 1, 1, 1]
    with pytest.raises(ValueError, match="grace_period"):
        run(6, max_t=6, grace_period=2)
    assert last_steps(run(2, max_t=6)) == [2, 2, 2, 1, 1, 1] and said("its loop ended at 2 again")
    analysis = run(6, max_t=6)
    assert last_steps(analysis) == [2, 6, 6, 1, 1, 1] and open_sweep(analysis).finished
    assert len(raytrack.load(analysis).history()) == 17
    assert logged_steps(analysis.trials[2]) == [1, 2, 3, 4, 5, 6]


def test_a_larger_max_t_of_rays_asha_is_refused_by_name(tmp_path):
    def run(max_t):
        scheduler = ASHAScheduler(metric="val/pass_k", mode="max", max_t=max_t)
        sweep(counting(tmp_path / "log", [0.5]), tmp_path, scheduler=scheduler, resume="AUTO")

    run(2)
    with pytest.raises(ValueError, match="max_t"):
        run(4)
