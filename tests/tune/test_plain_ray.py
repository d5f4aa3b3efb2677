"""Reading what this version of Ray leaves without raytrack."""

import os
import pickle
import tempfile
from pathlib import Path

import pytest
import ray
from ray import tune

import raytrack
from tests.cli.test_commands import run
from tests.loops import Counter, sweep

pytestmark = pytest.mark.usefixtures("cluster")


def test_a_classs_checkpoints_have_their_steps_and_scores_and_early_failures_are_listed(tmp_path, monkeypatch):
    class Flaky(Counter):
        def step(self):
            assert self.config["i"] == 0
            return super().step()

    every_fifth = tune.CheckpointConfig(checkpoint_frequency=5, checkpoint_at_end=True)
    options = {"stop": {"training_iteration": 17}, "checkpoint_config": every_fifth, "raise_on_failed_trial": False}
    sweep(Flaky, tmp_path, 2, [], **options)
    monkeypatch.setattr(pickle, "loads", None)
    found = [(one.step, one.score("val/pass_k")) for one in raytrack.load(tmp_path / "sweep").checkpoints()]
    assert found == [(5, 5), (10, 10), (15, 15), (17, 17)]
    assert run("status", tmp_path / "sweep", "--metric", "val/pass_k", "--json")["states"] == {
        "finished": 1,
        "failed": 1,
    }


@pytest.mark.slow
@pytest.mark.skipif(
    os.environ.get("RAY_TRAIN_V2_ENABLED", str(int(ray.__version__ >= "2.51"))) != "1", reason="Train V1"
)
def test_a_train_run_loads(tmp_path):
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    def loop():
        for step, accuracy in enumerate([0.1, 0.9, 0.3, 0.5], 1):
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "weights").write_text(str(step))
                ray.train.report({"acc": accuracy}, ray.train.Checkpoint.from_directory(folder) if step > 1 else None)

    keep = ray.train.CheckpointConfig(num_to_keep=1, checkpoint_score_attribute="acc")
    DataParallelTrainer(loop, run_config=ray.train.RunConfig("run", str(tmp_path), checkpoint_config=keep)).fit()
    experiment = raytrack.load(tmp_path / "run")
    assert [one.step for one in experiment.checkpoints()] == [2, 4]
    assert Path(experiment.best("acc").path, "weights").read_text() == "2"
    for command in (["status"], ["checkpoints"], ["report", "-o", tmp_path / "page.html"]):
        run(*command, tmp_path / "run", "--metric", "acc")
