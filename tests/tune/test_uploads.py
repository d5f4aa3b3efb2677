"""Storage that fails as an object store does, and a second driver."""

import os
import tempfile
from pathlib import Path

import pytest
import ray
from ray import tune
from ray.cluster_utils import Cluster
from ray.train import ScalingConfig

import raytrack
from raytrack import TrackingCallback
from raytrack.store import uploads
from tests.conftest import slow
from tests.loops import (
    KillDriver,
    eventually,
    first_time,
    in_another_driver,
    keeping,
    logged_steps,
    notes,
    on_disk,
    run_until_killed,
    scripted,
    sweep,
    vals,
)
from tests.store.faults import Faulty


def test_a_file_that_storage_refuses_at_close_costs_no_checkpoint(tmp_path, cluster, said):
    def train(config):
        uploads.PATIENCE_SECONDS, patience = 0, uploads.PATIENCE_SECONDS
        for metrics in vals(0.5, 0.9):
            with tempfile.TemporaryDirectory() as folder:
                for name in ("weights", "optimizer"):
                    Path(folder, name).write_text("x")
                report = tune.report if config["i"] else raytrack.session.report
                try:
                    report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))
                finally:
                    uploads.PATIENCE_SECONDS = 0 if metrics["val"]["pass_k"] == 0.5 else patience

    disk = Faulty(tmp_path)
    disk.refused = "checkpoint_000001/weights"
    analysis = sweep(train, "runs", 2, storage_filesystem=disk.filesystem, checkpoint_config=keeping(1))
    experiment = raytrack.load(analysis)
    assert [one.step for one in experiment.checkpoints()] == [1, 1] and len(experiment.history()) == 4
    assert said("no checkpoint for step 2", "ACCESS_DENIED") and said("may be incomplete", "lacks weights")
    assert "raytrack" not in "".join(path.read_text() for path in tmp_path.glob("runs/sweep/*/result.json"))


@pytest.mark.slow
def test_an_upload_outlasts_an_outage(tmp_path, cluster):
    def outage(path):
        if "000001" in path and first_time(tmp_path / "failed"):
            raise OSError("503")

    disk = Faulty(tmp_path)
    disk.gate = outage
    analysis = sweep(
        scripted([vals(0.5, 0.9)]), "runs", storage_filesystem=disk.filesystem, checkpoint_config=keeping(1)
    )
    assert [one.step for one in raytrack.load(analysis).checkpoints()] == [2] and (tmp_path / "failed").exists()


def test_a_retry_falls_back_from_a_checkpoint_that_was_emptied(tmp_path, cluster, said):
    class Empty(tune.Callback):
        def on_trial_recover(self, iteration, trials, trial, **info):
            Path(trial.checkpoint.path, "weights").write_text("")

    train = scripted([vals(1, 2, 3, 4)], fail_at=4, log=tmp_path / "log")
    analysis = sweep(train, tmp_path, 1, [TrackingCallback(), Empty()], checkpoint_config=keeping(2), max_failures=1)
    assert [step for _, step in notes(tmp_path / "log")] == [1, 2, 3, 3, 4]
    assert logged_steps(analysis.trials[0]) == [1, 2, 3, 4] and said("step 3", "damaged", "weights has 0 bytes")


def test_a_second_driver_is_refused_and_the_first_goes_on(tmp_path, cluster):
    class Wait(tune.Callback):
        def on_trial_save(self, iteration, trials, trial, **info):
            (tmp_path / "running").touch()
            eventually((tmp_path / "refused").exists)

    def run(*callbacks):
        options = {"checkpoint_config": keeping(1), "resume": "AUTO"}
        return sweep(scripted([vals(0.9, 0.1, 0.2)]), tmp_path, 1, [TrackingCallback(), *callbacks], **options)

    first = in_another_driver(lambda: run(Wait()))
    eventually((tmp_path / "running").exists)
    with pytest.raises(RuntimeError, match=f"process {first.pid} on"):
        run()
    (tmp_path / "refused").touch()
    assert first.wait(100) == 0 and on_disk(run().trials[0]) == [1, 3]


@pytest.mark.slow
@pytest.mark.parametrize("entry", ["tune.run", *slow("Tuner.restore")])
def test_with_every_snapshot_destroyed_a_grid_finishes_with_each_step_once(tmp_path, cluster, said, entry):
    def tuner():
        run = tune.RunConfig("sweep", str(tmp_path), callbacks=callbacks, verbose=0)
        one_by_one = tune.TuneConfig(max_concurrent_trials=1, reuse_actors=True)
        return tune.Tuner(train, param_space={"i": tune.grid_search([0, 1, 2])}, tune_config=one_by_one, run_config=run)

    train = scripted([vals(1, 2, 3)] * 3, log=tmp_path / "log")
    callbacks = [TrackingCallback(), KillDriver(tmp_path / "killed", 1, 2)]
    run_until_killed(lambda: tuner().fit())
    for file in (*tmp_path.glob("sweep/*-*.json"), *tmp_path.glob("sweep/raytrack/*.zip")):
        file.write_bytes(bytes(file.stat().st_size))
    if entry == "tune.run":
        sweep(train, tmp_path, 3, resume=True)
    else:
        assert not tune.Tuner.restore(str(tmp_path / "sweep"), train).fit().errors
    assert sorted(notes(tmp_path / "log")) == [[i, step] for i in range(3) for step in (1, 2, 3)]
    assert raytrack.load(tmp_path / "sweep").history()["training_iteration"].to_pylist() == [1, 2, 3] * 3
    assert len(tune.ExperimentAnalysis(tmp_path / "sweep").trials) == 3 and said("snapshot of 2 trials is lost")


@pytest.mark.slow
@pytest.mark.parametrize("workers", [False, True])
def test_a_node_that_does_not_share_the_storage_is_refused_before_it_trains(tmp_path, own_cluster, workers):
    class OwnDisk(Faulty):
        """Each node has a folder of its own under the same path."""

        def __setstate__(self, state):
            on_head = os.environ.get("RAYTRACK_TEST_NODE") is None
            self.__init__(tmp_path / ("head" if on_head else "other"))

    for name in ("head", "other/runs/sweep"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "other/runs/sweep/.validate_storage_marker").touch()  # All that Ray looks for.
    train = scripted([vals(0.5)], log=tmp_path / "log")
    nodes = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False})
    try:
        ray.init(address=nodes.address)
        nodes.add_node(num_cpus=1, env_vars={"RAYTRACK_TEST_NODE": "other"})
        trainable = raytrack.as_trainable(train, ScalingConfig(num_workers=1)) if workers else train
        with pytest.raises((RuntimeError, tune.TuneError)) as caught:
            sweep(trainable, "runs", storage_filesystem=OwnDisk(tmp_path / "head").filesystem)
        errors = [str(caught.value), *(path.read_text() for path in tmp_path.glob("head/**/error.txt"))]
    finally:
        ray.shutdown()
        nodes.shutdown()
    assert "all nodes share" in "".join(errors) and not notes(tmp_path / "log")
