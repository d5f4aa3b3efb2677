"""Errors, the bill and ``raytrack stop``, through real Ray."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from ray.tune.schedulers import ASHAScheduler

import raytrack
from raytrack.results.experiment import open_sweep
from raytrack.store.requests import Requests
from tests.cli.test_commands import run
from tests.loops import (
    KillDriver,
    eventually,
    first_time,
    last_steps,
    report,
    resumed_step,
    run_until_killed,
    scripted,
    sweep,
    vals,
)
from tests.store.sweeps import local

pytestmark = pytest.mark.usefixtures("cluster")


def test_each_failed_attempt_is_in_the_journal_with_its_own_error(tmp_path):
    def train(config):
        if first_time(tmp_path / "raised"):
            raise MemoryError("out of memory")
        os._exit(1)

    sweep(train, tmp_path, metric="x", mode="max", max_failures=1, raise_on_failed_trial=False)
    raised, died = open_sweep(tmp_path / "sweep").trials[0].state.failures
    assert raised.error == "MemoryError: out of memory" and "in train" in raised.trace and "died" in died.error
    assert "MemoryError: out of memory" in run("status", tmp_path / "sweep")
    assert raytrack.load(tmp_path / "sweep").costs()["crashes"].to_pylist() == [2]


def test_a_running_driver_takes_a_stop(tmp_path):
    def train(config):
        for step in range(1, 600):
            report(step, {"x": step})
            time.sleep(0.1)

    def ask():
        eventually(lambda: list(tmp_path.glob("sweep/*/checkpoint_000001")))
        return run("stop", tmp_path / "sweep", "00000")

    with ThreadPoolExecutor() as pool:
        answer = pool.submit(ask)
        analysis = sweep(train, tmp_path)
        assert "has taken the request" in answer.result()
    assert last_steps(analysis)[0] < 599 and "`raytrack stop` asked" in run("why", tmp_path / "sweep", "00000")


@pytest.mark.slow
def test_a_stop_that_was_asked_of_a_dead_sweep_is_carried_out_once_by_its_resumes(tmp_path):
    def train(config):
        for step in range(resumed_step() + 1, 5):
            report(step, {"x": step})

    def fit():
        callbacks = [raytrack.TrackingCallback(), KillDriver(tmp_path / "killed", 0, 2)]
        return sweep(train, tmp_path, 2, callbacks, resume="AUTO", max_concurrent_trials=1)

    run_until_killed(fit)
    Requests(local(tmp_path / "sweep")).stop(open_sweep(tmp_path / "sweep").trials[0].state.trial_id)
    assert last_steps(fit()) == last_steps(fit()) == [2, 4]
    stopped = open_sweep(tmp_path / "sweep").trials[0]
    assert [one.cause for one in stopped.state.decisions] == ["user"] and len(stopped.attempts) == 1


@pytest.mark.slow
def test_the_bill_counts_a_span_around_a_report_once_and_work_after_the_last_save_as_other(tmp_path):
    def train(config):
        timer = raytrack.Timer(device=False)
        for step in range(1, 5):
            time.sleep(0.5)
            with timer("save"):
                report(step, {"x": step}, timer=timer)
        time.sleep(2)

    (bill,) = raytrack.load(sweep(train, tmp_path)).costs().to_pylist()
    # Only floors, which a slow machine cannot break.
    assert bill["training_seconds"] > 1.5 and bill["other_seconds"] > 1.5 and bill["saving_seconds"] > 0


@pytest.mark.slow
def test_asha_stops_no_trial_early_that_reaches_its_max_t(tmp_path):
    asha = ASHAScheduler(max_t=3, grace_period=1, reduction_factor=2)
    options = {"scheduler": asha, "metric": "val/pass_k", "mode": "max", "max_concurrent_trials": 1}
    sweep(scripted([vals(0.9, 0.9, 0.9, 0.9), vals(0.1, 0.1, 0.1, 0.1)]), tmp_path, 2, **options)
    assert "2 finished (1 stopped early)" in run("status", tmp_path / "sweep")
