"""Trainables and helpers for the tests that run real Tune. Workers import this module, so it stays light."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ray
from ray import tune
from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION

import raytrack
from raytrack import session


def resumed_step():
    checkpoint = session.get_checkpoint()
    if checkpoint is None:
        return 0
    with checkpoint.as_directory() as folder:
        return int(Path(folder, "weights").read_text())


def report(step, /, metrics, save=True, **options):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "weights").write_text(str(step))
        return session.report(metrics, checkpoint=folder if save else None, **options)


def first_time(marker):
    """True once for each marker file, whatever process asks."""
    fresh = not os.path.exists(marker)
    Path(marker).touch()
    return fresh


def note(path, *fields):
    with open(path, "a") as file:
        file.write(json.dumps(fields) + "\n")


def notes(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()] if Path(path).exists() else []


def scripted(reports, saves=lambda step: True, fail_at=None, log=None):
    """A function whose trial ``i`` makes ``reports[i]``. It fails once before ``fail_at``, and logs its steps."""

    def train(config):
        own = reports[config["i"]]
        for step in range(resumed_step() + 1, len(own) + 1):
            if step == fail_at and first_time(f"{log}.failed{config['i']}"):
                raise RuntimeError("preempted")
            if log:
                note(log, config["i"], step)
            report(step, own[step - 1], saves(step))

    return train


def vals(*scores):
    return [{} if score is None else {"val": {"pass_k": score, "k": 4}} for score in scores]


def keeping(count, attribute="val/pass_k", **options):
    return tune.CheckpointConfig(num_to_keep=count, checkpoint_score_attribute=attribute, **options)


def sweep(trainable, root, trials=1, callbacks=None, **options):
    options = {"config": {"i": tune.grid_search(list(range(trials)))}, "reuse_actors": True, **options}
    callbacks = [raytrack.TrackingCallback()] if callbacks is None else callbacks
    return tune.run(trainable, name="sweep", storage_path=str(root), callbacks=callbacks, verbose=0, **options)


def by_index(analysis):
    return sorted(analysis.trials, key=lambda trial: trial.config["i"])


def last_steps(analysis):
    return [trial.last_result.get("training_iteration", 0) for trial in by_index(analysis)]


def on_disk(trial):
    return sorted(int((folder / "weights").read_text()) for folder in Path(trial.path).glob("checkpoint_*"))


def logged_steps(trial):
    return [row["training_iteration"] for row in notes(Path(trial.path, "result.json"))]


class KillDriver(tune.Callback):
    """SIGKILL once trial ``i`` has reported this step, or has saved it; only the first time for each marker."""

    def __init__(self, marker, i, step, after="save"):
        self.marker, self.when = str(marker), (i, step, after)

    def on_trial_result(self, iteration, trials, trial, result, **info):
        self._maybe(trial, result, "result")

    def on_trial_save(self, iteration, trials, trial, **info):
        self._maybe(trial, trial.last_result, "save")

    def _maybe(self, trial, result, event):
        if (trial.config["i"], result["training_iteration"], event) == self.when and first_time(self.marker):
            time.sleep(0.3)  # Ray's own copy to storage, if one is under way, gets done.
            os.kill(os.getpid(), signal.SIGKILL)


# Its standard input closes when pytest ends, however that happens.
_DRIVER = """
import os, ray, sys, threading
work = sys.stdin.buffer.read(int(sys.stdin.buffer.readline()))
threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
ray.init(address=sys.argv[1])
ray.cloudpickle.loads(work)()
"""
_drivers = []


def in_another_driver(work, variables=(), **options):
    """Start ``work`` in a process of its own, on this cluster. It is killed when the test ends."""
    pickled = ray.cloudpickle.dumps(work)
    command = [sys.executable, "-c", _DRIVER, ray.get_runtime_context().gcs_address]
    # Without that variable it starts a W&B service of its own, as a separate script would.
    environment = {name: value for name, value in os.environ.items() if name != "WANDB_SERVICE"} | dict(variables)
    process = subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, **options)
    _drivers.append(process)
    process.stdin.write(b"%d\n%b" % (len(pickled), pickled))
    process.stdin.flush()
    return process


def end_other_drivers():
    """A driver that outlived its test would keep the shared cluster's CPUs from every later one."""
    while _drivers:
        with _drivers.pop() as process:
            process.kill()


def run_until_killed(work):
    assert in_another_driver(work).wait(200) == -signal.SIGKILL


def drain(node_id, seconds=120):
    """Give a node the notice that a cloud gives before it takes a spot machine back."""
    gcs = ray._raylet.GcsClient(address=ray.get_runtime_context().gcs_address)
    gcs.drain_node(node_id, DRAIN_NODE_REASON_PREEMPTION, "preempted", int(1000 * (time.time() + seconds)))


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


class Counter(tune.Trainable):
    """Scores ``config["scores"]`` in turn, or else its own state, which grows by ``config["rate"]``."""

    def setup(self, config):
        self.state = 0

    def step(self):
        self.state += self.config.get("rate", 1)
        scores = self.config.get("scores")
        return {"val": {"pass_k": scores[self.iteration] if scores else self.state}}

    def save_checkpoint(self, folder):
        Path(folder, "weights").write_text(str(self.state))

    def load_checkpoint(self, folder):
        self.state = int(Path(folder, "weights").read_text())

    def reset_config(self, config):
        self.state = 0
        return True
