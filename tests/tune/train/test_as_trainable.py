"""Real gloo workers. Starting a group takes seconds, so each test covers several behaviours."""

import os
import signal
import tempfile
import time
from pathlib import Path

import fsspec
import numpy as np
import pytest
import ray
from pyarrow.fs import FSSpecHandler, PyFileSystem
from ray.train import ScalingConfig

import raytrack
from raytrack import PassKHalvingScheduler, PassKScheduler, TrackingCallback, as_trainable, reduce, session
from tests.loops import (
    KillDriver,
    by_index,
    eventually,
    first_time,
    keeping,
    last_steps,
    logged_steps,
    note,
    notes,
    on_disk,
    report,
    resumed_step,
    run_until_killed,
    sweep,
    vals,
)

pytestmark = pytest.mark.usefixtures("cluster")


def rank():
    return ray.train.get_context().get_world_rank()


def nothing_is_left_running(log):
    import psutil

    eventually(lambda: ray.available_resources().get("CPU") == 2)
    eventually(lambda: not any(psutil.pid_exists(entry[-1]) for entry in notes(log)))


def test_reports_shards_reductions_and_a_dead_worker(tmp_path):
    passed = np.random.default_rng(0).random((5, 4)) < 0.3

    def train(config):
        import torch.distributed as dist

        timer, start, own = raytrack.Timer(40), resumed_step(), rank()
        note(tmp_path / "log", dist.get_backend(), start, os.getpid())
        for step in range(start + 1, 41):
            if (step, own) == (25, 1) and first_time(tmp_path / "killed"):
                os.kill(os.getpid(), signal.SIGKILL)
            timer.record("work", [1, 4][own] / 100)
            prompts = np.arange(own, 6, 2) % 5
            scores = reduce.rollouts(passed[prompts], prompt_ids=prompts, rollout_ids=np.tile(np.arange(4), 3))
            metrics = {"step": step, "score": -abs(step - 20), "loss": reduce.mean(own), f"only{own}": 1, "val": scores}
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, ["weights", "shard1"][own]).write_text(str(step))
                session.report(metrics, None if step % 10 else folder, timer)

    trainable = as_trainable(train, ScalingConfig(num_workers=2))
    analysis = sweep(trainable, tmp_path, max_failures=1, checkpoint_config=keeping(1, "score"))
    trial, history = analysis.trials[0], raytrack.load(analysis).history().to_pydict()
    assert sorted(entry[:2] for entry in notes(tmp_path / "log")) == [["gloo", 0]] * 2 + [["gloo", 20]] * 2
    assert history["step"] == logged_steps(trial) == list(range(1, 41))
    assert on_disk(trial) == [20, 40] and len(list(Path(trial.path).glob("**/shard1"))) == 2
    last = trial.last_result
    assert (last["loss"], last["only0"], last["only1"], last["val"]) == (0.5, 1, 1, raytrack.score_rollouts(passed))
    assert [last[f"timing/work/{leaf}"] for leaf in ("mean", "max", "slowest_rank", "count")] == [0.025, 0.04, 1, 2]
    assert history["time/remaining_estimate"][20] > 0  # The first report after the restore.
    nothing_is_left_running(tmp_path / "log")


@pytest.mark.slow
def test_a_stop_ends_workers_that_run_ahead_or_are_stuck(tmp_path):
    def train(config):
        note(tmp_path / "log", os.getpid())
        report(1, vals(0.1)[0])
        report(2, vals(0.9)[0], save=False)
        if config["i"] == 1:
            time.sleep(300)
        for step in range(3, 1000):
            report(step, {})

    analysis = sweep(as_trainable(train, ScalingConfig()), tmp_path, 2, scheduler=PassKScheduler(target=0.5))
    assert (last_steps(analysis), [on_disk(trial) for trial in analysis.trials]) == ([2, 2], [[1], [1]])
    nothing_is_left_running(tmp_path / "log")


@pytest.mark.slow
def test_halving_pauses_worker_groups_and_a_killed_driver_loses_nothing(tmp_path):
    def train(config):
        for step in range(resumed_step() + 1, 9):
            note(tmp_path / "log", config["i"], step, os.getpid())
            report(step, vals(0.9 - config["i"] / 10)[0])

    def run():
        callbacks = [TrackingCallback(), KillDriver(tmp_path / "killed", 2, 1)]
        options = {"scheduler": PassKHalvingScheduler(max_t=3), "checkpoint_config": keeping(1), "resume": "AUTO"}
        return sweep(as_trainable(train, ScalingConfig()), tmp_path, 3, callbacks, **options)

    run_until_killed(run)
    analysis = run()
    assert [on_disk(trial) for trial in by_index(analysis)] == [[3], [3], [1]]
    assert logged_steps(by_index(analysis)[0]) == [1, 2, 3]
    nothing_is_left_running(tmp_path / "log")


@pytest.mark.slow
def test_a_rank_that_skips_a_report_is_an_error_not_a_hang(tmp_path):
    def train(config):
        stuck = first_time(tmp_path / f"first{rank()}")
        session.report({"x": 1})
        if rank() == 0:
            session.report({"x": 2})
        elif stuck:
            time.sleep(300)

    trainable = as_trainable(train, ScalingConfig(num_workers=2), report_timeout=5)
    trial = sweep(trainable, tmp_path, raise_on_failed_trial=False, max_failures=1).trials[0]
    assert "waited up to 5 s" in str(trial.get_error()) and "rank 1 ended its loop after 1" in str(trial.get_error())


@pytest.mark.slow
def test_the_death_of_the_trials_own_process_frees_its_workers(tmp_path):
    class KillTrial(ray.tune.Callback):
        def on_trial_result(self, iteration, trials, trial, result, **info):
            os.kill(result["pid"], signal.SIGKILL)

    def train(config):
        note(tmp_path / "log", os.getpid())
        session.report({})
        time.sleep(300)

    trainable = as_trainable(train, ScalingConfig())
    sweep(trainable, tmp_path, 1, [TrackingCallback(), KillTrial()], raise_on_failed_trial=False)
    nothing_is_left_running(tmp_path / "log")


@pytest.mark.slow
@pytest.mark.parametrize("stuck_in", ["step", pytest.param("upload", marks=pytest.mark.slow)])
def test_the_end_of_the_time_budget_frees_workers_that_are_stuck(tmp_path, stuck_in):
    class Budget(ray.tune.Stopper):
        """Ends the sweep as ``time_budget_s`` does, but on an event."""

        def __call__(self, trial_id, result):
            return False

        def stop_all(self):
            return (tmp_path / "stuck").exists()

    def stick():
        (tmp_path / "stuck").touch()
        time.sleep(300)

    class Endless(FSSpecHandler):
        def open_input_stream(self, path):
            stick()

    def train(config):
        note(tmp_path / "log", os.getpid())
        report(1, {})
        if stuck_in == "step":
            stick()
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "weights").write_text("2")
            session.report({}, ray.train.Checkpoint(folder, PyFileSystem(Endless(fsspec.filesystem("file")))))

    analysis = sweep(as_trainable(train, ScalingConfig()), tmp_path, stop=Budget())
    assert (tmp_path / "stuck").exists() and last_steps(analysis) == [1]
    nothing_is_left_running(tmp_path / "log")
