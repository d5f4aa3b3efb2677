"""Programs as trials of real Tune, from a Tuner and from a sweep file."""

import base64
import io
import json
import re
import shutil
import zipfile
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner
from ray import tune

import raytrack
from raytrack.cli import main
from tests.loops import notes, sweep

PROGRAM = """
import argparse, json, os, pathlib, sys, tempfile
from raytrack import session

parser = argparse.ArgumentParser()
parser.add_argument("--x", type=float)
parser.add_argument("--steps", type=int, default=4)
parser.add_argument("--die_at", type=int)
args = parser.parse_args()
checkpoint = session.get_checkpoint()
begun = int(pathlib.Path(checkpoint.path, "step").read_text()) if checkpoint else 0
for step in range(begun + 1, args.steps + 1):
    if step == args.die_at and not os.path.exists("died"):
        open("died", "w").write(str(os.getpid()))
        os.kill(int(os.environ["WORKER"]), 9)
        import time; time.sleep(600)
    print(json.dumps([args.x, step]), file=open("steps", "a"))
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "step").write_text(str(step))
        session.report({"loss": args.x / step}, folder)
"""
FILE = """
program: train.py
method: grid
metric: {name: loss, goal: minimize}
parameters:
  x: {values: [3, 1, 2]}
raytrack: {storage: runs}
"""


@pytest.fixture(autouse=True)
def project(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(PROGRAM)


def run(text, *flags):
    Path("sweep.yaml").write_text(text)
    return CliRunner().invoke(main, ["sweep", "sweep.yaml", *flags], catch_exceptions=False)


def test_a_sweep_file_ends_with_its_winner_and_resumes_only_as_it_was():
    text = FILE.replace("3, 1, 2", "3, 1")
    result = run(text, "--max-steps", "3", "--keep", "1")
    assert result.exit_code == 0 and "with loss 0.3333 at step 3. x=1" in result.output, result.output
    assert Path("runs/sweep/report.html").exists() and len([*Path("runs").glob("*/*/checkpoint_*")]) == 2
    again = run(text)
    assert again.exit_code == 0 and "nothing ran" in again.output and len(notes("steps")) == 6
    assert "the command changed" in run(text.replace("train.py", "other.py")).output
    assert "cannot change the parameters (x)" in run(FILE.replace("3, 1", "3")).output


@pytest.mark.slow
def test_a_resume_keeps_its_flags_and_says_which_version_each_trial_ran():
    assert run(FILE.replace("3, 1, 2", "3"), "--keep", "4", "--cpus", "2").exit_code == 0
    Path("train.py").write_text(PROGRAM + "# Edited.")
    result = run(FILE.replace("3, 1, 2", "3, 1"), "--accept-changes")
    first, second = (line for line in result.stdout.splitlines() if line.startswith("Version"))
    assert first.endswith("_00000.") and "changed train.py" in second and second.endswith("_00001.")
    assert len([*Path("runs").glob("*/*/checkpoint_*")]) == 8


@pytest.mark.slow
def test_a_misspelt_metric_is_mended_and_no_step_is_trained_twice():
    text = FILE.replace("3, 1, 2", "3, 1")
    assert run(text.replace("loss, goal: minimize", "los, goal: maximize"), "--cpus", "2", "--keep", "1").exit_code == 1
    result = run(text)
    assert result.exit_code == 0 and "with loss 0.25 at step 4. x=1" in result.output, result.output
    assert len(notes("steps")) == 8 and len([*Path("runs").glob("*/*/checkpoint_*")]) == 2
    assert "checkpoint_score" not in result.output


def readable(data):
    """Yield the bytes of a file, and of all that is zipped or encoded in it."""
    yield data
    if zipfile.is_zipfile(io.BytesIO(data)):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            for name in archive.namelist():
                yield from readable(archive.read(name))
    for pickled in re.findall(rb"800[2-5](?:[0-9a-f]{2}){8,}", data):
        yield bytes.fromhex(pickled.decode())
    for pickled in re.findall(rb"gA[A-Za-z0-9+/]{2}(?:[A-Za-z0-9+/]{4}){8,}", data):
        yield base64.b64decode(pickled)


@pytest.mark.slow
def test_a_sweep_is_mended_and_resumed_in_a_bucket_that_gets_no_secret(server, monkeypatch):
    """The cluster was running before the variable was set, and its workers have no key to the bucket."""
    bucket, uri = server("s3")
    monkeypatch.setenv("HF_TOKEN", "secret-from-the-shell")
    check = (
        "\nassert [sys.argv.pop(), sys.argv.pop()] == ['--hub_token=secret-typed', 'secret-from-the-shell']\nparser ="
    )
    Path("train.py").write_text(PROGRAM.replace("\nparser =", check))
    text = FILE.replace("grid", "random").replace("values: [3, 1, 2]", "min: 1.0, max: 2.0")
    text += "command: ['${interpreter}', train.py, '${args}', '${envvar:HF_TOKEN}', --hub_token=secret-typed]\n"
    text += "run_cap: "
    storage = ["--storage", uri.format("keys"), "--retries", "0"]
    results = [run(text.replace(" x:", " y:") + "1", *storage), run(text + "1", *storage), run(text + "2", *storage)]
    assert [result.exit_code for result in results] == [1, 0, 0], [result.output for result in results]
    assert "2 finished" in results[-1].output and not any("secret" in result.output for result in results)
    names = (bucket / "keys").sizes()
    assert "sweep/tuner.pkl" in names and any(name.startswith("sweep/raytrack/earlier/1/command_") for name in names)
    assert not [name for name in names if any(b"secret" in part for part in readable((bucket / "keys").read(name)))]
    (bucket / "keys/sweep/raytrack").write("void.txt", b"x did not reach the trainer.")
    assert "x did not reach the trainer. Give another --name" in run(text + "2", *storage).output


@pytest.mark.slow
def test_a_sweep_file_takes_a_grid_that_has_grown_and_a_fork():
    assert run(FILE.replace("3, 1, 2", "3"), "--max-steps", "3").exit_code == 0
    added = CliRunner().invoke(main, ["add", "runs/sweep", "x=7", "--from", "00000/checkpoint_000001"])
    assert "The next resume adds it" in added.output
    assert run(FILE, "--max-steps", "3").exit_code == 0
    assert sorted(notes("steps")) == [*([x, step] for x in (1, 2, 3) for step in (1, 2, 3)), [7, 3]]
    assert "cannot change the parameters" in run(FILE.replace("3, 1, 2", "3, 1"), "--max-steps", "3").output


@pytest.mark.slow
def test_halving_pauses_programs_and_a_moved_sweep_goes_further():
    text = FILE + "early_terminate: {type: hyperband, min_iter: 1}"
    assert run(text, "--cpus", "2", "--max-steps", "3").exit_code == 0
    assert sorted(notes("steps"))[:6] == [[x, step] for x in (1, 2) for step in (1, 2, 3)]
    shutil.move("runs", "moved")
    result = run(text, "--cpus", "2", "--max-steps", "4", "--storage", "moved")
    assert "with loss 0.25 at step 4" in result.output and notes("steps").count([1, 1]) == 1


@pytest.mark.slow
@pytest.mark.parametrize("method", ["random", "bayes"])
def test_a_larger_run_cap_adds_the_trials_of_the_dry_run(method):
    text = FILE.replace("grid", method).replace("values: [3, 1, 2]", "min: 0.0, max: 1.0")
    Path("train.py").write_text(PROGRAM[: PROGRAM.index("checkpoint =")] + "session.report({'loss': args.x})")
    text += "early_terminate: {type: hyperband, min_iter: 3}\nrun_cap: "
    planned = [float(words[-1][4:]) for words in json.loads(run(text + "3", "--dry-run", "--json").stdout)]
    assert "There is no best checkpoint" in run(text + "2").output and run(text + "3").exit_code == 0
    assert sorted(raytrack.load("runs/sweep").history()["loss"].to_pylist()) == sorted(planned)


@pytest.mark.slow
def test_a_budget_is_a_plan():
    text = FILE.replace("grid", "bayes").replace("values: [3, 1, 2]", "min: 0.0, max: 1.0")
    planned = json.loads(run(text + "run_cap: 2", "--budget", "3", "--max-steps", "4", "--dry-run", "--json").stdout)
    result = run(text + "run_cap: 2", "--budget", "3", "--max-steps", "4")
    assert result.exit_code == 0 and {x for x, _ in notes("steps")} == {float(words[-1][4:]) for words in planned}


@pytest.mark.slow
def test_a_silent_program_stops_the_sweep_which_goes_on_once_it_is_mended():
    Path("silent.py").write_text("print('hello')")
    result = run(FILE.replace("train.py", "silent.py"), "--concurrent", "1")
    assert result.exit_code == 1 and "ended without a report" in result.output and "(log: " in result.output
    assert "3 finished" in run(FILE).output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("values", "message"), [("1", "no winner"), ("1, 2, 3, 4, 5, 6, 7, 8, 9", "No trial has reported, and 5 failed")]
)
def test_failing_programs_end_the_sweep_with_their_error(values, message):
    Path("train.py").write_text("1 / 0")
    result = run(FILE.replace("3, 1, 2", values), "--retries", "0")
    assert result.exit_code == 1 and message in result.stderr and "ZeroDivisionError" in result.stderr
    assert len([*Path("runs").glob("*/*/output_*.log")]) < 9


@pytest.mark.slow
def test_a_killed_worker_takes_its_program_along_and_each_step_is_recorded_once(tmp_path):
    worker = "import psutil; os.environ['WORKER'] = str(psutil.Process().parents()[2].pid)\ncheckpoint ="
    Path("train.py").write_text(PROGRAM.replace("checkpoint =", worker))
    trainable = tune.with_resources(raytrack.as_command(["${interpreter}", "train.py", "${args}"]), {"cpu": 1})
    analysis = sweep(trainable, tmp_path / "runs", config={"x": 1, "die_at": 3}, max_failures=1)
    assert raytrack.load(analysis).history()["training_iteration"].to_pylist() == [1, 2, 3, 4]
    assert not psutil.pid_exists(int(Path("died").read_text()))


@pytest.mark.slow
def test_a_rehearsal_resumes_the_program_and_leaves_nothing():
    text = FILE.replace("grid", "random").replace("parameters:", "parameters:\n  steps: {value: 50}")
    result = run(text, "--rehearse")
    assert result.exit_code == 0 and "found no problem" in result.output and not [*Path("runs").glob("reh*")]


@pytest.mark.slow
def test_two_ranks_pause_in_a_bucket_on_a_late_score(server):
    Path("train.py").write_text("""
import json, sys, torch.distributed as dist
from raytrack import session
dist.init_process_group("gloo")
x, state = json.loads(sys.argv[1])["x"], {"step": 0}
session.load_state(state)
for state["step"] in range(state["step"] + 1, 4):
    print("step", state["step"])
    session.report({}, state=state, step=state["step"], scored_later=True)
    session.report({"loss": x / state["step"]}, step=state["step"])
""")
    bucket, uri = server("s3")
    text = FILE + "early_terminate: {type: hyperband, min_iter: 1}\n"
    text += "command: [torchrun, --nproc-per-node=2, train.py, '${args_json}']"
    result = run(text, "--storage", uri.format("commands"), "--cpus", "2", "--retries", "0")
    assert "3 finished" in result.output and "Best checkpoint: s3://bucket/commands/" in result.output, result.output
    best = raytrack.load(uri.format("commands/sweep")).best("loss")
    assert (best.config, best.global_step) == ({"x": 1}, 3)
    logs = [name for name in (bucket / "commands").sizes() if name.endswith(".log")]
    assert len(logs) >= 3 and any(b"step 3" in (bucket / "commands").read(name) for name in logs)


@pytest.mark.slow
def test_a_rank_that_hangs_behind_a_shell_is_restarted_from_its_bucket(server):
    Path("train.py").write_text("""
import os, time, torch.distributed as dist
from raytrack import session
dist.init_process_group("gloo")
state = {"step": 0}
session.load_state(state)
for state["step"] in range(state["step"] + 1, 6):
    if state["step"] == 4 and dist.get_rank() == 1 and not os.path.exists("hung"):
        open("hung", "w").close()
        time.sleep(1000)
    session.report({"loss": 1 / state["step"]}, state=state, step=state["step"])
""")
    Path("run.sh").write_text('torchrun --nproc-per-node=2 train.py "$@"\n')
    _, uri = server("s3")
    text = FILE.replace("3, 1, 2", "1") + "command: [sh, run.sh, '${args}']"
    result = run(text, "--storage", uri.format("stalls"), "--cpus", "2", "--stall-seconds", "20")
    assert result.exit_code == 0 and "stalled after step 3" in result.output, result.output
    experiment = uri.format("stalls/sweep")
    assert raytrack.load(experiment).history()["global_step"].to_pylist() == [1, 2, 3, 4, 5]
    printed = CliRunner().invoke(main, ["logs", experiment, "0"]).output
    assert "==> Attempt 2" in printed and 'train.py", line 10' in printed
