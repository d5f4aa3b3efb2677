"""Drained nodes and signals."""

import os
import signal
import time

import pytest
import ray
from ray import tune
from ray.cluster_utils import Cluster
from ray.train import ScalingConfig

import raytrack
from raytrack import TrackingCallback, session
from raytrack.results.experiment import open_sweep
from tests.loops import drain, first_time, in_another_driver, logged_steps, note, notes, report, resumed_step, sweep


def asking(log, waits_at):
    """Saves only when it is told to. Its first attempt idles at each step from ``waits_at`` on."""

    def train(config):
        start = resumed_step()
        for step in range(start + 1, start + 3 if start else 600):
            note(log, step, ray.get_runtime_context().get_node_id())
            time.sleep(0.1 * (step >= waits_at and not start))
            report(step, {}, save=session.should_save())

    return train


class At(tune.Callback):
    def __init__(self, step, marker, action):
        self.step, self.marker, self.action = step, marker, action

    def on_trial_result(self, iteration, trials, trial, result, **info):
        if result["training_iteration"] == self.step and first_time(self.marker):
            self.action()


def each_step_once(log):
    steps = [step for step, _ in notes(log)]
    return steps == list(range(1, len(steps) + 1)) and 5 < len(steps) < 500


@pytest.mark.parametrize(
    ("number", "code"),
    [(signal.SIGTERM, 128 + signal.SIGTERM), pytest.param(signal.SIGUSR1, 7, marks=pytest.mark.slow)],
)
def test_a_signal_saves_and_ends_the_driver_and_the_users_handler_runs(tmp_path, cluster, number, code):
    def own_handler(number, frame):
        (tmp_path / "handled").touch()
        if number == signal.SIGUSR1:
            raise SystemExit(7)

    def run():
        send = At(3, tmp_path / "sent", lambda: os.kill(os.getpid(), number))
        return sweep(asking(tmp_path / "log", 3), tmp_path, 1, [TrackingCallback(), send], resume="AUTO")

    assert in_another_driver(lambda: (signal.signal(number, own_handler), run())).wait(100) == code
    before = signal.getsignal(signal.SIGTERM)
    analysis = run()
    assert each_step_once(tmp_path / "log") and (tmp_path / "handled").exists()
    assert number.name in open_sweep(analysis).trials[0].state.decisions[0].reason
    assert signal.getsignal(signal.SIGTERM) is before


def test_a_trial_that_does_not_save_is_left_when_the_grace_period_ends(tmp_path, cluster, said):
    def train(config):
        report(1, {})
        report(2, {}, save=False)
        time.sleep(300)

    send = At(2, tmp_path / "sent", lambda: os.kill(os.getpid(), signal.SIGUSR1))
    sweep(train, tmp_path, 1, [TrackingCallback(grace_seconds=1), send])
    assert said("did not save in time") and not open_sweep(tmp_path / "sweep").finished
    assert [one.step for one in raytrack.load(tmp_path / "sweep").checkpoints()] == [1]


@pytest.mark.parametrize("workers", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_drained_trial_moves_with_no_step_redone_and_no_failure(tmp_path, own_cluster, workers):
    def move():
        drain(doomed.node_id)
        nodes.add_node(num_cpus=1)

    train = asking(tmp_path / "log", 3)
    trainable = raytrack.as_trainable(train, ScalingConfig(num_workers=1)) if workers else train
    nodes = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False})
    try:
        ray.init(address=nodes.address)
        doomed = nodes.add_node(num_cpus=1)
        analysis = sweep(trainable, tmp_path, 1, [TrackingCallback(), At(3, tmp_path / "drained", move)])
    finally:
        ray.shutdown()
        nodes.shutdown()
    assert each_step_once(tmp_path / "log") and analysis.trials[0].num_failures == 0
    assert [node == doomed.node_id for _, node in notes(tmp_path / "log")][-3:] == [True, False, False]
    assert len(logged_steps(analysis.trials[0])) == len(notes(tmp_path / "log"))


@pytest.mark.slow
def test_a_drain_of_the_drivers_node_saves_the_trials_of_other_nodes(tmp_path, own_cluster):
    nodes = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False})
    try:
        ray.init(address=nodes.address)
        # A job has such an actor beside its driver. Without one, Ray would end the drained node at once.
        supervisor = ray.remote(num_cpus=0)(type("Supervisor", (), {})).remote()
        ray.get(supervisor.__ray_ready__.remote())
        nodes.add_node(num_cpus=1)
        own = ray.get_runtime_context().get_node_id()
        callbacks = [TrackingCallback(), At(3, tmp_path / "drained", lambda: drain(own))]
        with pytest.raises(SystemExit, match=str(128 + signal.SIGTERM)):
            sweep(asking(tmp_path / "log", 3), tmp_path, 1, callbacks)
    finally:
        ray.shutdown()
        nodes.shutdown()
    assert [one.step for one in raytrack.load(tmp_path / "sweep").checkpoints()] == [notes(tmp_path / "log")[-1][0]]
