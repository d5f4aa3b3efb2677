"""What the terminal of ``raytrack sweep`` shows, as a process of its own with its own Ray."""

import subprocess
import sys

import pytest

from tests.cli.test_commands import run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("own_cluster")]

FILE = """
program: train.py
method: grid
metric: {name: loss, goal: minimize}
parameters:
  x: {values: [1, 2, 3]}
raytrack: {storage: runs}
"""
RUNS_OUT_OF_MEMORY = """
import pathlib, sys, tempfile
from raytrack import session

x = int(sys.argv[1].partition("=")[2])
checkpoint = session.get_checkpoint()
begun = int(pathlib.Path(checkpoint.path, "step").read_text()) if checkpoint else 0
for step in range(begun + 1, 6):
    if step == 4 and x > 1:
        print(*(f"line {number}: loss 0.5" for number in range(40)), sep="\\n")
        raise RuntimeError(f"CUDA out of memory. Tried to allocate {x}.00 GiB.")
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "step").write_text(str(step))
        session.report({"loss": x / step}, folder)
"""
ONLY_LOGS = """
import wandb

wandb.init()
for step in range(1, 9):
    wandb.log({"loss": wandb.config.x / step})
"""


def sweep_of(script, folder, *flags):
    (folder / "train.py").write_text(script)
    (folder / "sweep.yaml").write_text(FILE)
    command = [sys.executable, "-m", "raytrack", "sweep", "sweep.yaml", *flags]
    return subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=300)


def test_a_failure_that_trials_share_takes_one_line_and_a_resume_none(tmp_path):
    output = sweep_of(RUNS_OUT_OF_MEMORY, tmp_path).stdout
    (line,) = [line for line in output.splitlines() if "out of memory" in line]
    assert line.startswith("2 trials") and "after step 3" in line and "/output_" in line
    assert "Restored on" not in output and "Traceback" not in output and len(output.splitlines()) < 25, output
    log = run("logs", tmp_path / "runs/sweep", "00001")
    assert "Attempt 2" in log and log.count("line 39: loss") == log.count("==> Attempt") == log.count("==> Failed")


def test_a_rehearsal_of_a_script_that_only_logs_finds_no_problem_and_names_no_python(tmp_path):
    result = sweep_of(ONLY_LOGS, tmp_path, "--rehearse", "--first-rung", "2")
    assert result.returncode == 0 and "only calls wandb.log" in result.stdout, result.stdout
    assert "session" not in result.stdout and "each 1,000 steps" in result.stdout
