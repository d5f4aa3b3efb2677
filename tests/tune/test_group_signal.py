"""``timeout`` and job runners signal more processes than the driver."""

import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from tests.loops import eventually, notes
from tests.tune.test_ctrl_c import check_ended_in_order, is_alive, training, write_project

pytestmark = pytest.mark.slow


def test_under_timeout_the_trial_saves_and_the_command_exits(tmp_path, own_cluster):
    command = ["timeout", "600", sys.executable, *write_project(tmp_path, "command")]
    with (tmp_path / "output").open("w") as output:
        timeout = subprocess.Popen(command, cwd=tmp_path, stdout=output, stderr=output)
    try:
        eventually(lambda: len(notes(tmp_path / "steps")) >= 3, 120)
    finally:
        timeout.send_signal(signal.SIGALRM)  # Its time is up.
    assert timeout.wait(60) == 124
    assert check_ended_in_order(tmp_path).latest.step == notes(tmp_path / "steps")[-1]


def test_the_driver_does_not_abort_when_the_signal_ends_its_ray_too(tmp_path, own_cluster):
    """No trial can save then, and Ray ends the driver a minute later."""
    with training(tmp_path, write_project(tmp_path, "command")) as driver:
        root = psutil.Process(driver.pid)
        family = root.children(recursive=True)
        program = [process for process in family if "train.py" in process.cmdline()]
        for process in [root, *root.children()]:
            process.terminate()
        code = driver.wait(100)
        eventually(lambda: not any(map(is_alive, program)), 20)
        for process in family:  # Ray's own agents go on trying to reach its GCS.
            with suppress(psutil.NoSuchProcess):
                process.kill()
    output = (tmp_path / "output").read_text()
    assert program and code != -signal.SIGABRT and "AsyncGetDrainingNodes" not in output, output
