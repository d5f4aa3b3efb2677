"""Where an attempt's life meets Ray's own: dead workers, reused actors, handles and moved folders."""

import os
import shutil
import signal
import tempfile
import threading
import time
from pathlib import Path

import pytest
import ray
from ray import tune
from ray._private.state import state as cluster_state
from ray.train import ScalingConfig
from ray.tune.schedulers import HyperBandScheduler

import raytrack
from raytrack import PassKHalvingScheduler, TrackingCallback, session
from raytrack.tune.run import current_run
from tests.loops import (
    KillDriver,
    eventually,
    first_time,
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
from tests.store.faults import Faulty
from tests.tune.hearing import NoteResults

pytestmark = pytest.mark.usefixtures("cluster")


def gated(root, gate):
    disk = Faulty(root)
    disk.gate = gate
    return {"storage_filesystem": disk.filesystem}


def test_a_sweep_ends_though_a_worker_is_killed_in_its_upload_while_it_waits_at_a_rung(tmp_path, recwarn, caplog):
    def die_once_all_have_reported(path):
        if "_00000_" in path and first_time(tmp_path / "killed"):
            eventually(lambda: all([i, 1] in notes(tmp_path / "heard") for i in range(3)))
            os.kill(os.getpid(), signal.SIGKILL)

    def train(config):
        for step in range(resumed_step() + 1, 4):
            folder = tmp_path / f"own{config['i']}"
            folder.mkdir()
            (folder / "weights").write_text(str(step))
            session.report(vals(0.1 + config["i"] / 4)[0], folder, move=True)

    options = {"scheduler": PassKHalvingScheduler(max_t=3), "raise_on_failed_trial": False}
    trainable = tune.with_resources(train, {"CPU": 0.5})
    callbacks = [TrackingCallback(), NoteResults(tmp_path / "heard")]
    analysis = sweep(trainable, tmp_path, 3, callbacks, **options, **gated(tmp_path, die_once_all_have_reported))
    assert last_steps(analysis) == [1, 3, 3]
    assert "restricted" not in caplog.text + "".join(str(one.message) for one in recwarn)


@pytest.mark.slow
def test_a_save_that_one_rank_is_too_slow_for_fails_and_the_next_is_stored(tmp_path, said):
    def slow_once(path):
        if "checkpoint_000000/__1" in path:
            time.sleep(8)

    def train():
        for step in (1, 2):
            session.report({}, state={"step": step, "rank": ray.train.get_context().get_world_rank()})

    trainable = raytrack.as_trainable(train, ScalingConfig(num_workers=2), report_timeout=5)
    analysis = sweep(trainable, tmp_path, stop={"training_iteration": 2}, **gated(tmp_path, slow_once))
    assert [one.step for one in raytrack.load(analysis).checkpoints()] == [2] and said("outlasted")


def test_a_grid_that_is_moved_makes_its_new_trials_in_the_new_place(tmp_path):
    def run(root):
        callbacks = [TrackingCallback(), KillDriver(tmp_path / "killed", 0, 1)]
        train = scripted([vals(score) for score in (0.1, 0.2, 0.9, 0.3)])
        return sweep(train, root, 4, callbacks, resume="AUTO", max_concurrent_trials=1)

    run_until_killed(lambda: run(tmp_path / "old"))
    shutil.move(tmp_path / "old", tmp_path / "new")
    run(tmp_path / "new")
    moved = raytrack.load(tmp_path / "new/sweep")
    assert len(moved.checkpoints()) == 4 and moved.best("val/pass_k").config == {"i": 2}
    assert not (tmp_path / "old").exists()


def test_a_handle_that_is_passed_at_each_step_is_as_one_that_is_kept(tmp_path):
    class Stepper:
        def step(self, handle, step):
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "weights").write_text(str(step))
                saves = handle.should_save()
                handle.report({"threads": threading.active_count(), **vals(0.5)[0]}, folder if saves else None)

    def train(config):
        actor = ray.remote(num_cpus=0)(Stepper).remote()
        for step in range(1, 9):
            ray.get(actor.step.remote(session.handle(), step))

    experiment = raytrack.load(sweep(train, tmp_path, scheduler=PassKHalvingScheduler(max_t=6, grace_period=3)))
    assert [one.step for one in experiment.checkpoints()] == [3, 6]
    assert len(set(experiment.history()["threads"].to_pylist()[3:])) == 1


def test_a_writer_that_outlives_its_trial_leaves_the_next_trial_of_its_actor_alone(tmp_path):
    class StopFirst(tune.Callback):
        def on_step_end(self, iteration, trials, **info):
            if trials and trials[0].last_result.get("training_iteration") and first_time(tmp_path / "stopped"):
                current_run().controller.tune.stop_trial(trials[0])

    def until_the_next_trial_runs(path):
        if "_00000_" in path:
            eventually((tmp_path / "next").exists)

    def train(config):
        if config["i"] == 0:
            note(tmp_path / "log", os.getpid())
            session.report({}, state={"step": 1})
            while True:
                session.report({})
        (tmp_path / "next").touch()
        eventually(lambda: any(file.name in (".metadata", "state.pickle") for file in tmp_path.glob("**/*_000000/*")))
        time.sleep(0.5)
        note(tmp_path / "log", os.getpid(), bool(session.get_checkpoint() or tune.get_checkpoint()))

    callbacks = [TrackingCallback(grace_seconds=0), StopFirst()]
    trainable = tune.with_resources(train, {"CPU": 2})
    sweep(trainable, tmp_path, 2, callbacks, **gated(tmp_path, until_the_next_trial_runs))
    (first,), second = notes(tmp_path / "log")
    assert second == [first, False]


@pytest.mark.parametrize("stop", [{"scheduler": PassKHalvingScheduler(max_t=2)}, {"stop": {"training_iteration": 2}}])
def test_a_script_runs_on_after_a_last_step_that_stops_its_trial(tmp_path, stop):
    def train(config):
        report(1, vals(0.5)[0])
        session.loop.current().last_step()
        report(2, vals(0.6)[0])
        (tmp_path / "exported").touch()

    analysis = sweep(train, tmp_path, **stop)
    assert (tmp_path / "exported").exists() and raytrack.load(analysis).best("val/pass_k").step == 2


def test_a_ray_without_drains_loses_only_its_notices(tmp_path, monkeypatch, said):
    monkeypatch.delattr(type(cluster_state), "get_draining_nodes")
    assert last_steps(sweep(scripted([vals(1, 1)]), tmp_path)) == [2]
    assert len(said("notices", "get_draining_nodes", "All else works")) == 1


def test_hyperband_ends_trials_whose_uploads_are_slow(tmp_path):
    def train(config):
        for step in range(resumed_step() + 1, 5):
            folder = tmp_path / f"own{config['i']}"
            folder.mkdir()
            (folder / "weights").write_text(str(step))
            if (config["i"], step) == (1, 4):  # Ray itself hangs if both reach the end in the same instant.
                eventually(lambda: [0, 4] in notes(tmp_path / "heard"))
            session.report({"score": config["i"]}, folder, move=True)

    scheduler = HyperBandScheduler(metric="score", mode="max", max_t=4, reduction_factor=2)
    trainable, disk = tune.with_resources(train, {"CPU": 0.5}), gated(tmp_path, lambda path: time.sleep(0.5))
    callbacks = [TrackingCallback(), NoteResults(tmp_path / "heard")]
    assert last_steps(sweep(trainable, tmp_path, 2, callbacks, scheduler=scheduler, **disk)) == [4, 4]
