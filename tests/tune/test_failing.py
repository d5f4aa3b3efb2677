"""Retries, bad nodes and divergence, through real Ray."""

import math
import os
import pickle
import re
import signal
import sys
from collections import Counter
from pathlib import Path

import pytest
import ray
from click.testing import CliRunner
from ray import tune
from ray.cluster_utils import Cluster
from ray.train import ScalingConfig
from ray.tune.experiment import Trial

import raytrack
from raytrack import session
from raytrack._ray import placing
from raytrack.cli import main
from raytrack.results.experiment import open_sweep
from tests.cli.test_commands import run
from tests.loops import eventually, first_time, keeping, last_steps, note, notes, on_disk, report, resumed_step, sweep

QUIETLY = {"raise_on_failed_trial": False}


def states(root):
    return [trial.state for trial in open_sweep(root / "sweep").trials]


def kinds(state):
    return [failure.kind for failure in state.failures]


def test_the_same_error_twice_is_final_and_a_rerun_goes_on_once_it_is_mended(tmp_path, cluster):
    def train(config):
        for step in range(resumed_step() + 1, 4):
            if step == 3 and not (tmp_path / "mended").exists():
                raise MemoryError(f"Tried to allocate {os.getpid()} MiB at {hex(id(config))}")
            report(step, {"x": step})

    (trial,) = sweep(train, tmp_path, max_failures=-1, **QUIETLY).trials
    first, second = states(tmp_path)[0].failures
    assert trial.status == Trial.ERROR and (first.final, second.step) == (None, 2) and "same error" in second.final
    assert b"raytrack.tune" not in pickle.dumps(trial) and type(pickle.loads(pickle.dumps(trial))) is Trial
    (tmp_path / "mended").touch()
    assert last_steps(sweep(train, tmp_path, max_failures=-1, resume="AUTO+ERRORED")) == [3]


def test_a_diverged_trial_stops_without_a_scheduler_and_keeps_what_it_had(tmp_path, cluster):
    def train(config):
        for step in range(1, 30):
            report(step, {"loss": 1.0 if step < 3 else math.nan, "score": step})

    analysis = sweep(train, tmp_path, checkpoint_config=keeping(2, "score"))
    assert last_steps(analysis) == [7] and on_disk(analysis.trials[0]) == [1, 2, 7]
    assert raytrack.load(tmp_path / "sweep").best("score").step == 2
    assert "diverged: loss was nan" in run("why", tmp_path / "sweep", "00000")


@pytest.mark.slow
def test_a_trial_that_gets_on_keeps_its_retries_and_a_killed_one_uses_them(tmp_path, cluster):
    def train(config):
        if config["i"]:
            os.kill(os.getpid(), signal.SIGKILL)
        step = resumed_step() + 1
        report(step, {"x": step})
        if step < 4:
            raise ConnectionError("the reward server is away")

    sweep(train, tmp_path, 2, max_failures=2, **QUIETLY)
    getting_on, killed = states(tmp_path)
    assert (getting_on.state, kinds(getting_on)) == ("finished", ["error"] * 3)
    assert (killed.state, kinds(killed)) == ("failed", ["killed"] * 3)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["function", "workers", "command"])
def test_our_own_refusal_gets_one_attempt(tmp_path, cluster, way, monkeypatch):
    def train(config):
        session.report({"x": 1}, checkpoint="no such folder")

    monkeypatch.chdir(tmp_path)
    program = "from raytrack import session; session.report({'x': 1}, checkpoint='no such folder')"
    trainable = {
        "function": lambda: train,
        "workers": lambda: raytrack.as_trainable(train, ScalingConfig(num_workers=1)),
        "command": lambda: raytrack.as_command([sys.executable, "-c", program]),
    }[way]()
    sweep(trainable, tmp_path, config={}, max_failures=3, **QUIETLY)
    assert kinds(states(tmp_path)[0]) == ["refusal"]


@pytest.mark.slow
def test_a_class_whose_setup_fails_gets_two_attempts(tmp_path, cluster):
    class Broken(tune.Trainable):
        def setup(self, config):
            raise KeyError("lr")

    sweep(Broken, tmp_path, max_failures=5, **QUIETLY)
    assert kinds(states(tmp_path)[0]) == ["error", "error"]


@pytest.mark.slow
def test_weights_that_are_not_finite_stop_the_trial_and_never_win(tmp_path, cluster):
    def train(config):
        import torch

        model = torch.nn.Linear(2, 2)
        for step in range(1, 30):
            if step == 3:
                model.bias.data[0] = math.nan
            session.report({"score": step}, state={"model": model})

    assert last_steps(sweep(train, tmp_path, checkpoint_config=keeping(1, "score")))[0] < 10
    assert raytrack.load(tmp_path / "sweep").best("score").step == 2
    assert "the weights in model.bias were not finite at step 3" in run("why", tmp_path / "sweep", "00000")


PROGRAM = """
import os, sys, wandb
wandb.init()
fate = sys.argv[1].partition("=")[2]
for step in range(1, 13):
    if fate == "memory" and step == 3:
        raise MemoryError(f"CUDA out of memory. Tried to allocate {os.getpid()} MiB")
    if fate == "nan" and step >= 3:
        wandb.log({"train/loss": 0.0, "train/grad_norm": float("nan")}, step=step)
    else:
        wandb.log({"train/loss": 1 / step, "train/grad_norm": 1.0}, step=step)
"""
FILE = """
program: train.py
method: grid
metric: {name: train/loss, goal: minimize}
parameters: {fate: {values: [nan, memory, fine]}}
raytrack: {storage: runs}
"""


@pytest.mark.slow
def test_a_sweep_of_a_wandb_script_ends_its_doomed_trials_early(tmp_path, cluster, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(PROGRAM)
    Path("sweep.yaml").write_text(FILE)
    output = CliRunner().invoke(main, ["sweep", "sweep.yaml"], catch_exceptions=False).output
    (experiment,) = Path("runs").iterdir()
    by_fate = {trial.state.config["fate"]: trial.state for trial in open_sweep(experiment).trials}
    assert kinds(by_fate["memory"]) == ["error", "error"] and by_fate["memory"].failures[0].log
    assert (by_fate["nan"].stop.cause, by_fate["nan"].stop.global_step) == ("diverged", 7)
    assert re.search(rf"Winner.*{by_fate['fine'].trial_id}", output)


@pytest.fixture
def nodes(own_cluster):
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
    cluster = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False, "_system_config": quick})
    try:
        ray.init(address=cluster.address)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


@pytest.mark.slow
@pytest.mark.skipif(not placing.is_supported(), reason="this Ray cannot keep a placement group off a node")
@pytest.mark.parametrize("trials", [2, 6])
def test_a_bad_node_is_avoided_and_costs_no_trial(tmp_path, nodes, trials):
    def train(config):
        node = ray.get_runtime_context().get_node_id()
        note(tmp_path / "log", node)
        if node == bad:
            eventually((tmp_path / "reported").exists)
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
        for step in range(1, 4):
            report(step, {"x": step})
        if first_time(tmp_path / "reported"):  # It keeps the good node until the bad one has failed twice.
            eventually(lambda: len(list(Path(tmp_path).glob("failed*"))) >= 2)

    class MarkFailures(tune.Callback):
        def on_trial_recover(self, iteration, trials, trial, **info):
            (tmp_path / f"failed{iteration}").touch()

    bad = nodes.add_node(num_cpus=1).node_id
    nodes.add_node(num_cpus=1)
    analysis = sweep(train, tmp_path, trials, [raytrack.TrackingCallback(), MarkFailures()], max_failures=3)
    assert last_steps(analysis) == [3] * trials
    assert Counter(node for (node,) in notes(tmp_path / "log"))[bad] == 2


@pytest.mark.slow
def test_a_lost_node_needs_no_retries(tmp_path, nodes):
    def train(config):
        for step in range(resumed_step() + 1, 4):
            report(step, {"x": step})
            if step == 2 and first_time(tmp_path / "waited"):
                eventually(lambda: False)

    class Remove(tune.Callback):
        def on_step_end(self, iteration, trials, **info):
            if (tmp_path / "waited").exists() and first_time(tmp_path / "removed"):
                nodes.remove_node(doomed, allow_graceful=False)
                nodes.add_node(num_cpus=1)

    doomed = nodes.add_node(num_cpus=1)
    analysis = sweep(train, tmp_path, 1, [raytrack.TrackingCallback(), Remove()])
    assert last_steps(analysis) == [3] and kinds(states(tmp_path)[0]) == ["lost"]
