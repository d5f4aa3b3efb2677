"""Signals as a terminal and ``timeout`` send them: to the whole process group, of a driver that started its own Ray."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

from raytrack.engine.costs import attempts_in
from raytrack.results.experiment import open_sweep
from tests.loops import eventually, notes

LOOP = """
import json, pathlib, time
from raytrack import session

def train(config):
    checkpoint = session.get_checkpoint()
    begun = int(pathlib.Path(checkpoint.path, "step").read_text()) if checkpoint else 0
    for step in range(begun + 1, 3000):
        with open("{root}/steps", "a") as file:
            print(json.dumps(step), file=file)
        time.sleep(600 if {hangs} and step == 3 else 0.1)
        pathlib.Path("{root}/out/step").write_text(str(step))
        session.report(dict(loss=1 / step), "{root}/out" if session.should_save() else None)
"""
ONLY_LOGS = """
import json, time, wandb
wandb.init(mode="disabled")
for step in range(1, 3000):
    wandb.log({"loss": 1 / step})
    with open("steps", "a") as file:
        print(json.dumps(step), file=file)
    time.sleep(0.5)
"""
TUNER = """
import raytrack
from ray import tune
run = tune.RunConfig("sweep", "{root}/runs", verbose=0)
raytrack.fit_or_resume(tune.Tuner(train, run_config=run))
print("fit returned")
"""
FILE = """
program: train.py
method: grid
metric: {name: loss, goal: minimize}
parameters: {x: {values: [1]}}
"""
COMMAND = ["-m", "raytrack", "sweep", "sweep.yaml", "--storage", "runs", "--grace-seconds", "600"]


def write_project(root, driver, hangs=False):
    """Return the driver's arguments."""
    (root / "out").mkdir()
    (root / "sweep.yaml").write_text(FILE)
    loop = LOOP.format(root=root, hangs=hangs)
    if driver == "tuner":
        (root / "train.py").write_text(loop + TUNER.format(root=root))
        return ["train.py"]
    (root / "train.py").write_text(ONLY_LOGS if driver == "logging" else f"{loop}\ntrain(None)")
    return COMMAND


@contextmanager
def training(root, arguments):
    """Yield the driver once its trial is at step 3. Afterwards none of its processes may be left."""
    with (root / "output").open("w") as output:
        command = [sys.executable, "-u", *arguments]
        driver = subprocess.Popen(command, cwd=root, stdout=output, stderr=output, start_new_session=True)
    family = [psutil.Process(driver.pid)]
    try:
        eventually(lambda: driver.poll() is not None or len(notes(root / "steps")) >= 3, 120)
        assert driver.poll() is None, (root / "output").read_text()
        family += family[0].children(recursive=True)
        yield driver
        eventually(lambda: not any(map(is_alive, family)), 20)
    finally:
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        driver.wait()


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def check_ended_in_order(root):
    """Return the trial's state."""
    output = (root / "output").read_text()
    assert "ERROR" not in output and "Traceback" not in output, output
    sweep = open_sweep(root / "runs/sweep")
    [trial] = sweep.trials
    [attempt] = attempts_in(trial.contents.events)
    assert not sweep.finished and attempt.noticed and not attempt.crashed
    return trial.state


@pytest.mark.parametrize(
    ("driver", "number", "code"),
    [
        ("command", signal.SIGINT, 130),
        pytest.param("command", signal.SIGTERM, 143, marks=pytest.mark.slow),
        pytest.param("tuner", signal.SIGINT, 0, marks=pytest.mark.slow),
        pytest.param("tuner", signal.SIGTERM, 143, marks=pytest.mark.slow),
    ],
)
def test_a_signal_to_the_whole_group_has_the_trial_save(tmp_path, own_cluster, driver, number, code):
    with training(tmp_path, write_project(tmp_path, driver)) as process:
        if number == signal.SIGTERM:
            process.send_signal(number)  # ``timeout`` signals its child, and then the group.
        os.killpg(process.pid, number)
        assert process.wait(60) == code, (tmp_path / "output").read_text()
    assert check_ended_in_order(tmp_path).latest.step == notes(tmp_path / "steps")[-1]
    assert ("fit returned" in (tmp_path / "output").read_text()) == (code == 0)


@pytest.mark.slow
def test_a_second_ctrl_c_does_not_wait_for_a_trial_that_is_in_a_long_step(tmp_path, own_cluster):
    with training(tmp_path, write_project(tmp_path, "command", hangs=True)) as process:
        os.killpg(process.pid, signal.SIGINT)
        eventually(lambda: "Ctrl-C again" in (tmp_path / "output").read_text())
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(1)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(20) == 130
    assert check_ended_in_order(tmp_path).latest is None


@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_a_script_that_only_logs(tmp_path, own_cluster):
    with training(tmp_path, write_project(tmp_path, "logging")) as process:
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(60) == 130
    check_ended_in_order(tmp_path)
    assert "did not save in time" not in (tmp_path / "output").read_text()
