"""Hangs through real Ray. The watchdog's decisions are tested in ``tests/engine/test_watchdog.py``."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from ray import tune
from ray.train import ScalingConfig

import raytrack
from raytrack.engine.events import STALL
from raytrack.results.experiment import open_sweep
from raytrack.store import silences
from raytrack.store.location import locate
from raytrack.store.requests import Requests
from tests.conftest import slow
from tests.loops import Counter, eventually, first_time, last_steps, note, notes, report, resumed_step, sweep

STEPS = 5
PROGRAM = """
import sys
from tests.tune.test_stalls import train
train({"i": int(sys.argv[2].partition("=")[2]), "root": sys.argv[1]})
"""


def hang(root):
    """Hold the GIL, ignore SIGTERM, and leave a child that is in another session."""
    child = subprocess.Popen(["sleep", "1000"], start_new_session=True)
    libc = ctypes.PyDLL(None)
    libc.signal(signal.SIGTERM, 1)
    note(f"{root}/pids", os.getpid(), child.pid)
    while True:
        libc.sleep(1000)


def train(config):
    """Trial 0 hangs once, after step 3."""
    for step in range(resumed_step() + 1, STEPS + 1):
        is_the_place = step == 4 and config["i"] == 0 and os.environ.get("RANK", "0") == "0"
        if is_the_place and first_time(f"{config['root']}/hung"):
            hang(config["root"])
        report(step, {"score": step})


class HangsAsItSaves(Counter):
    def step(self):
        return {**super().step(), "done": self.iteration + 1 >= STEPS}

    def save_checkpoint(self, folder):
        if self.state == 3 and self.config["i"] == 0:
            hang(self.config["root"])
        super().save_checkpoint(folder)


def run(kind, root, trials=1, callbacks=(), **options):
    """Each trial takes all the CPUs."""
    if kind == "function":
        trainable = tune.with_resources(train, {"CPU": 2})
    elif kind == "class":
        trainable = tune.with_resources(HangsAsItSaves, {"CPU": 2})
        options["checkpoint_config"] = tune.CheckpointConfig(checkpoint_frequency=1)
    elif kind == "workers":
        trainable = raytrack.as_trainable(train, ScalingConfig(num_workers=2))
    else:
        (root / "train.py").write_text(PROGRAM)
        command = raytrack.as_command([sys.executable, str(root / "train.py"), str(root), "${args}"])
        trainable = tune.with_resources(command, {"CPU": 2})
    config = {"i": tune.grid_search(list(range(trials))), "root": str(root)}
    return sweep(trainable, root, callbacks=list(callbacks), config=config, **options)


def hung_processes(root):
    alive = []
    for pids in notes(root / "pids"):
        alive += [pid for pid in pids if psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie"]
    return alive


def log_of(root):
    return "".join(path.read_text() for path in root.glob("sweep/*/output_*"))


def stalled_steps(root):
    """On a busy machine a start may stall too."""
    failures = [failure for trial in open_sweep(root / "sweep").trials for failure in trial.state.failures]
    assert {failure.kind for failure in failures} <= {STALL}
    return [failure.step for failure in failures if failure.step]


class Reader(tune.Callback):
    def __init__(self, root):
        self.root, self.seen = root, []

    def on_step_end(self, iteration, trials, **info):
        self.seen += silences.read(locate(self.root / "sweep")).values()


class StopsWhatHangs(tune.Callback):
    def __init__(self, root):
        self.root, self.asked_at, self.waited = root, None, None

    def on_step_end(self, iteration, trials, **info):
        if self.asked_at is None and (self.root / "pids").exists():
            Requests(locate(self.root / "sweep")).stop(trials[0].trial_id)
            self.asked_at = time.monotonic()

    def on_trial_start(self, iteration, trials, trial, **info):
        if self.asked_at is not None:
            self.waited = time.monotonic() - self.asked_at


@pytest.mark.parametrize("kind", ["function", *slow("command", "workers")])
def test_a_trial_that_hangs_has_its_stacks_logged_and_resumes(tmp_path, cluster, kind):
    reader = Reader(tmp_path)
    seconds = 4 if kind == "function" else 12
    analysis = run(kind, tmp_path, callbacks=[raytrack.TrackingCallback(stall_seconds=seconds), reader])
    assert last_steps(analysis) == [STEPS] and stalled_steps(tmp_path) == [3]
    assert " in hang\n" in log_of(tmp_path) and hung_processes(tmp_path) == []
    assert "step" in {silence.doing for silence in reader.seen}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["function", "command", "workers", "class"])
def test_a_stop_ends_a_trial_that_hangs_and_the_next_gets_its_place(tmp_path, cluster, kind, capfd, caplog):
    user = StopsWhatHangs(tmp_path)
    analysis = run(kind, tmp_path, trials=2, callbacks=[raytrack.TrackingCallback(), user])
    assert last_steps(analysis) == [3, STEPS] and stalled_steps(tmp_path) == []
    assert user.waited < 90 and hung_processes(tmp_path) == []
    assert "Should not have reached here" not in capfd.readouterr().err + caplog.text


class StopsAllAtAHang(tune.Stopper):
    def __init__(self, root):
        self.root = root

    def __call__(self, trial_id, result):
        return False

    def stop_all(self):
        return (self.root / "pids").exists()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["function", "command"])
def test_the_end_of_the_sweep_leaves_no_process_of_a_trial_that_hangs(tmp_path, cluster, kind):
    run(kind, tmp_path, callbacks=[raytrack.TrackingCallback()], stop=StopsAllAtAHang(tmp_path))
    eventually(lambda: not hung_processes(tmp_path), 5)


@pytest.mark.slow
def test_a_timer_keeps_a_long_step_alive_in_a_function_that_never_calls_the_session(tmp_path, cluster):
    def train(config):
        timer = raytrack.Timer(device=False)
        tune.report({"score": 0})
        for _ in range(40):
            with timer("rollout"):
                time.sleep(0.25)
        tune.report({"score": 1})

    analysis = sweep(train, tmp_path, callbacks=[raytrack.TrackingCallback(stall_seconds=4)])
    assert last_steps(analysis) == [2] and stalled_steps(tmp_path) == []


@pytest.mark.slow
def test_an_evaluation_that_hangs_is_killed_and_run_again(tmp_path, cluster):
    def evaluate(checkpoint):
        if first_time(tmp_path / "hung"):
            hang(tmp_path)
        return {"judged": int(Path(checkpoint.path, "weights").read_text())}

    evaluator = raytrack.Evaluator(evaluate, resources={"CPU": 2})
    callback = raytrack.TrackingCallback(evaluators=[evaluator], stall_seconds=4)
    sweep(lambda config: report(1, {"score": 1}), tmp_path, callbacks=[callback])
    [trial] = open_sweep(tmp_path / "sweep").trials
    assert trial.state.latest.metrics["judged"] == 1
    assert " in hang\n" in log_of(tmp_path) and hung_processes(tmp_path) == []


@pytest.mark.parametrize("seconds", [-1, float("nan"), "60", True])
def test_stall_seconds_must_be_a_time(seconds):
    with pytest.raises(ValueError, match="stall_seconds must be a number of seconds"):
        raytrack.TrackingCallback(stall_seconds=seconds)
