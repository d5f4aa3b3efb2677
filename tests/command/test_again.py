"""A second run of ``raytrack sweep``, without Ray: the trials' journals are written in place of Tune's run."""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

import raytrack
from raytrack import _masking as masking
from raytrack.cli import main
from raytrack.cli.wording import reworded
from raytrack.command.memory import named_files
from raytrack.command.tuner import Sweep
from raytrack.engine.events import Committed, Decided, Named, Reported, SessionBegan, Started, StateChanged
from raytrack.store.journal import Journal
from raytrack.store.location import JOURNAL, SWEEP, locate
from raytrack.tune import signals

FILE = """
program: train.py
method: grid
metric: {name: loss, goal: minimize}
parameters:
  x: {values: [1, 2]}
command: [python, '${program}', --config=grpo.yaml, --model, '${envvar:MODEL}', '--t=${envvar:HF_TOKEN}', '${args}']
"""
RECORD = Path("runs/sweep/raytrack/sweep_file.json")


class Tune:
    """Each run takes the first trial that has not finished to ``state``, with one report of ``row``."""

    def __init__(self):
        self.flags, self.state, self.row, self.meanwhile = [], "finished", {"loss": 1.0}, lambda: None
        self.decisions, self.refusal = [], None

    def fit(self, sweep):
        if self.refusal:
            raise ValueError(self.refusal)
        self.flags.append(sweep.file.flags)
        objective, journal = sweep.file.objective, Journal(sweep.folder / SWEEP / JOURNAL)
        journal.read()
        retention = {"metric": objective.metric, "mode": objective.mode, "per_trial": sweep.file.flags.keep}
        shape = sweep.schedule.scheduler.shape()
        journal.append([SessionBegan(time.time(), retention, shape, trials=sweep.trials, samples=sweep.trials)])
        left = []
        for number, config in enumerate(sweep.schedule.configs()):
            trial = Journal(sweep.folder / f"command_{number}" / JOURNAL)
            if not any(getattr(event, "state", None) == "finished" for event in trial.read().events):
                left.append((trial, f"t{number}", config))
        for trial, name, config in left[:1]:
            trial.append([Named(name, name), Started(0, config, time.time())])
            self.meanwhile()
            report = Reported({**self.row, "training_iteration": 1}, time.time())
            trial.append([report, *self.decisions, StateChanged(self.state, time.time())])
        if len(left) <= 1:
            journal.append([StateChanged("finished", time.time())])
        return SimpleNamespace(errors=[])


@pytest.fixture(autouse=True)
def tune(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("MODEL", "small")
    monkeypatch.setenv("HF_TOKEN", "first-token")
    write({"train.py": "import helper", "helper.py": "", "grpo.yaml": "use_peft: true\n"})
    stand_in = Tune()
    monkeypatch.setattr(Sweep, "tuner", lambda sweep: sweep)
    monkeypatch.setattr(raytrack, "fit_or_resume", stand_in.fit)
    monkeypatch.setattr(signals, "exit_on_ctrl_c", lambda: None)
    return stand_in


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def run(*flags, text=FILE):
    Path("sweep.yaml").write_text(text)
    return CliRunner().invoke(main, ["sweep", "sweep.yaml", "--storage", "runs", *flags], catch_exceptions=False)


def stored_bytes():
    return {path: path.read_bytes() for path in Path("runs").rglob("*") if path.is_file()}


def test_a_flag_comes_from_the_line_then_the_file_then_the_last_run(tune):
    tune.state = "queued"
    run("--keep", "10", "--gpus", "2", "--retries", "1", "--max-steps", "5", "--accept-changes")
    result = run("--max-steps", "7", text=FILE + "raytrack: {retries: 0, max_steps: 6}")
    flags = tune.flags[-1]
    assert (flags.keep, flags.gpus, flags.retries, flags.max_steps, flags.accept_changes) == (10, 2, 0, 7, False)
    assert "As in the last run: --gpus 2 --keep 10." in result.stderr
    run("--forget", "max-steps")
    assert (tune.flags[-1].keep, tune.flags[-1].max_steps) == (10, None)


def test_the_flags_of_a_run_that_tune_refuses_are_not_kept(tune):
    run("--max-steps", "5")
    tune.refusal = "a resume cannot raise max_t from 5 to 9. Resume, or start an experiment of another name."
    assert "raise --max-steps from 5 to 9. Resume, or give another --name" in run("--max-steps", "9").stderr
    tune.refusal = None
    run()
    assert tune.flags[-1].max_steps == 5


def test_only_messages_about_a_resume_are_reworded():
    assert reworded("With num_to_keep=1, this resume deletes 2") == "With --keep 1, this resume deletes 2"
    assert reworded("The program has no option num_samples") == "The program has no option num_samples"


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda: write({"train.py": "other"}), "train.py changed"),
        (lambda: write({"grpo.yaml": "use_peft: false\n"}), "grpo.yaml changed"),
        (lambda: os.remove("grpo.yaml"), "grpo.yaml (now missing) changed"),
        (lambda: os.environ.update(MODEL="large"), "${envvar:MODEL} (from small to large) changed"),
    ],
)
def test_a_changed_input_is_refused_by_name_until_it_is_accepted(tune, change, named):
    run()
    before = stored_bytes()
    change()
    for flags in ([], ["--dry-run"]):
        result = run(*flags)
        assert result.exit_code == 1 and named in result.stderr and "--accept-changes" in result.stderr
    assert stored_bytes() == before and len(tune.flags) == 1
    first, second = (line for line in run("--accept-changes").stdout.splitlines() if line.startswith("Version"))
    assert first.endswith("ran t0.") and second.endswith(f"{named.removesuffix(' changed')}, ran t1.")
    assert run().exit_code == 0


def test_a_rotated_token_a_commit_and_another_folder_are_no_change(tune, tmp_path, monkeypatch):
    def text(token):
        words = f"{os.getcwd()}/.venv/bin/python, {os.getcwd()}/train.py, --hub_token={token}"
        return FILE.replace("python, '${program}'", words)

    def commit():
        subprocess.run("git init -q; git -c user.name=a -c user.email=a@b commit -q --allow-empty -m a", shell=True)

    write({"grpo.yaml": "hub_token: typed-in-yaml\n"})
    commit()
    run(text=text("typed-secret"))
    shutil.move(tmp_path / "project", tmp_path / "moved")
    monkeypatch.chdir(tmp_path / "moved")
    monkeypatch.setenv("HF_TOKEN", "second-token")
    write({"grpo.yaml": "hub_token: rotated-in-yaml\n", "helper.py": "imports are not followed"})
    commit()
    result = run(text=text("rotated-secret"))
    assert result.exit_code == 0 and "Version" not in result.output, result.output
    first, second = json.loads(RECORD.read_text())["runs"]
    assert first["git_commit"] != second["git_commit"] and second["git_dirty"] is False and "ray" in first["libraries"]
    assert not any(secret in RECORD.read_text() for secret in ("-secret", "first-token", "second-token", "-in-yaml"))


def test_a_dry_run_shows_no_secret_and_only_what_is_left():
    text = FILE.replace("--model", "--api_key, typed-secret, data.prompt_key=p, --pad_token=pad, --model")
    run(text=text)
    before = stored_bytes()
    [words] = json.loads(run("--dry-run", "--json", text=text).stdout)
    assert " ".join(words[3:]) == (
        "--api_key *** data.prompt_key=p --pad_token=pad --model small --t=${envvar:HF_TOKEN} --x=2"
    )
    assert stored_bytes() == before


def test_a_secret_is_refused_where_it_would_have_to_be_stored():
    result = run(text=FILE.replace("parameters:", "parameters:\n  hub_token: {value: typed-secret}"))
    assert "hub_token holds a secret" in result.stderr and "typed-secret" not in result.output
    result = run("--storage", "abfs://account:typed-secret@container/runs")
    assert "--storage has a secret" in result.stderr and "typed-secret" not in result.output
    result = CliRunner().invoke(main, ["status", "unknown://key:typed-secret@bucket/runs"])
    assert result.exit_code == 1 and "unknown://bucket" in result.stderr and "typed-secret" not in result.output


@pytest.mark.parametrize(
    "text",
    [
        "export HF_TOKEN='{}'",
        "WANDB_API_KEY={} python train.py",
        "train.py --fast --hub_token {} --lr 3",
        '{{"password": "{}"}}',
        "url: postgres://user:{}@host/db",
    ],
)
def test_a_secret_is_masked_where_it_stands(text):
    assert masking.masked(text.format("abc123")) == text.format("***")


@pytest.mark.parametrize(
    "text", ["eos_token: end", "PROMPT_KEY=question", "MAX_TOKEN_LEN=4096", "reward_fn_key=source", "HF_TOKEN=$MINE"]
)
def test_a_setting_is_not_taken_for_a_secret(text):
    assert masking.masked(text) == text


def test_the_files_that_a_command_names_are_its_inputs_and_not_its_outputs():
    script = """
        source .env  # notes.py is only mentioned.
        envsubst < base.yaml > made.yaml
        python "$(dirname "$0")/inner.py" --config made.yaml --output_file old.json --data data.jsonl \\
            --config-name ppo "$@" 2>&1 | tee -a log
        python -m package.module --model base
    """
    inputs = [".env", "scripts/inner.py", "data.jsonl", "package/module.py", "conf/ppo.yaml", "rewards.py", "a b.txt"]
    others = ["notes.py", "made.yaml", "old.json", "log", "base/model.bin", "run.log"]
    write(dict.fromkeys(inputs + others, "") | {"scripts/run.sh": script, "base.yaml": "reward: rewards.accuracy"})
    words = ["/usr/bin/env", "bash", "-c", "bash scripts/run.sh > old.json", "run.log", "--prompts=a b.txt"]
    assert {*named_files.digests(words, [("recipe", "grpo.yaml")])} == {
        *inputs,
        "scripts/run.sh",
        "base.yaml",
        "grpo.yaml",
    }


def test_a_huge_file_is_sampled():
    with open("huge.bin", "wb") as file:
        file.truncate(10**12)
    before = named_files.digest(Path("huge.bin"))
    with open("huge.bin", "r+b") as file:
        file.write(b"changed")
    assert named_files.digest(Path("huge.bin")) != before


def test_a_file_that_trials_write_is_no_input(tune):
    text = FILE.replace("--model", "--table, table.csv, --model")
    write({"table.csv": "from a run by hand"})
    tune.meanwhile = lambda: write({"table.csv": str(time.time())}) or os.utime("table.csv", (time.time(),) * 2)
    run(text=text)
    write({"table.csv": "again"})
    assert run(text=text).exit_code == 0


def test_an_edit_while_the_sweep_runs_is_a_change_too(tune):
    tune.meanwhile = lambda: write({"train.py": "edited"})
    run()
    assert "train.py changed" in run().stderr
    assert "which changed train.py, ran t1." in run("--accept-changes").stdout


@pytest.mark.parametrize(
    ("old", "new", "flags", "named"),
    [
        ("name: loss", "name: other", [], "the metric from loss to other"),
        ("minimize", "maximize", [], "the metric's goal"),
        ("[1, 2]", "[1, 3]", [], "the parameters (x)"),
        ("grid", "random", [], "the method from grid to random"),
        ("", "", ["--k", "8"], "--k"),
        ("", "", ["--first-rung", "2"], "the rungs that --first-rung"),
    ],
)
def test_what_would_spoil_the_scores_so_far_cannot_be_accepted(tune, old, new, flags, named):
    tune.decisions = [Decided("stop", "rung", "it was the worse")]
    run("--trainer", "trl", "--k", "4", "--first-rung", "1")
    result = run("--accept-changes", *flags, text=FILE.replace(old, new))
    assert result.exit_code == 1 and f"cannot change {named}" in result.stderr


def test_a_sweep_with_nothing_to_lose_is_mended_freely(tune):
    tune.state, tune.row = "failed", {"other": 1}
    run("--trainer", "trl", "--k", "4")
    write({"train.py": "mended"})
    assert "Resuming" in run().stdout
    tune.state, tune.row = "finished", {"loss": 1}
    assert "Sweeping 2" in run("--trainer", "lightning", text=FILE.replace("x:", "y:")).stdout
    assert Path("runs/sweep/raytrack/earlier/1/command_0/journal").is_dir()
    assert "y=1" in run(text=FILE.replace("x:", "y:")).stdout


@pytest.mark.parametrize(("reported", "says"), [("loss", "Resuming"), ("other", "Sweeping 2")])
def test_a_mended_metric_keeps_the_trials_that_reported_it(tune, reported, says):
    tune.row = {reported: 1}
    run(text=FILE.replace("name: loss", "name: los"))
    assert says in run().stdout


@pytest.mark.parametrize(
    ("goal", "saved_loss", "says"),
    [
        ("minimize", 1, "Resuming"),
        ("minimize", 3, "Sweeping"),
        ("maximize", 3, "Resuming"),
        ("maximize", 1, "Sweeping"),
    ],
)
def test_a_mended_metric_restarts_a_trainer_that_did_not_save_its_best_validation(tune, goal, saved_loss, says):
    text = FILE.replace("minimize", goal)
    tune.row = {"loss": 2}
    run("--trainer", "trl", text=text.replace("name: loss", "name: los"))
    journal = Journal(locate("runs/sweep/command_0") / JOURNAL)
    journal.read()
    journal.append([Committed("checkpoint_000000", {"loss": saved_loss, "training_iteration": 2}, time.time())])
    assert says in run(text=text).stdout


def test_void_results_are_set_aside(tune):
    run("--keep", "5")
    write({"runs/sweep/raytrack/void.txt": "x did not reach the trainer.", "train.py": "mended"})
    assert len(json.loads(run("--dry-run", "--json").stdout)) == 2 and not Path("runs/sweep-void-1").exists()
    assert "Sweeping 2" in run().stdout and tune.flags[-1].keep == 5
    assert Path("runs/sweep-void-1/raytrack/void.txt").exists() and not Path("runs/sweep/raytrack/void.txt").exists()


def test_a_finished_sweep_says_that_nothing_ran(tune):
    run(), run()
    result = run()
    assert result.exit_code == 0 and "nothing ran" in result.stdout and "Winner" in result.stdout
    assert "Sweeping" not in result.output and len(tune.flags) == 2


def test_a_flag_that_is_newer_than_a_sweeps_record_is_no_change(tune):
    run()
    run()
    stored = json.loads(RECORD.read_text())
    del stored["flags"]["grace_seconds"]
    RECORD.write_text(json.dumps(stored))
    assert "Resuming" not in run().output and len(tune.flags) == 2


def test_a_second_run_changes_nothing_while_the_first_starts(tune, monkeypatch):
    def while_ray_starts(sweep):
        before = stored_bytes()
        second = run("--keep", "1", text=FILE.replace("x:", "y:"))
        Path("sweep.yaml").write_text(FILE)
        assert f"{locate('runs/sweep').path} is in use" in second.stderr and stored_bytes() == before
        return sweep

    monkeypatch.setattr(Sweep, "tuner", while_ray_starts)
    run("--keep", "9")
    assert json.loads(RECORD.read_text())["flags"]["keep"] == 9 and len(tune.flags) == 1


def test_a_record_of_the_first_release_resumes_under_its_rules(tune):
    text = "program: train.py\nmethod: grid\nmetric: {name: loss}\nparameters: {x: {values: [1, 2]}}\n"
    run("--keep", "10", "--max-steps", "9", text=text)
    parameter = {"path": ["x"], "values": [1, 2], "probabilities": None, "distribution": "", "arguments": [], "q": None}
    first = {"parameters": [parameter], "method": "grid", "run_cap": None}
    first |= {"metric": {"metric": "loss", "mode": "min", "k": None}}
    first |= {"command": ["${env}", "${interpreter}", "train.py", "${args}"]}
    RECORD.write_text(json.dumps(first | dict.fromkeys(["trainer", "k", "reward", "threshold"])))
    text += "early_terminate: {type: hyperband, min_iter: 3}"
    assert "first compared at step 3" in run(text=text).stderr
    assert (tune.flags[-1].keep, tune.flags[-1].max_steps) == (10, 9)
    assert "first compared at step 3" in run("--dry-run", text=text).stderr
    write({"train.py": "edited"})
    assert "train.py changed" in run(text=text).stderr
