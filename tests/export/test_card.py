"""The model card, of sweeps whose record the real command has written."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from click.testing import CliRunner
from markdown_it import MarkdownIt

import raytrack
from raytrack.cli import main
from raytrack.command.tuner import Sweep
from raytrack.engine.events import Decided, Started
from raytrack.integrations.wandb.program_run import ProgramRun
from raytrack.store import software
from raytrack.store.requests import Requests
from raytrack.tune import signals
from tests.export.rig import commit, export, files, refusal, sweep_of, trial
from tests.store.sweeps import by, describe, local

ODD = 'it\'s $(touch made) `x` ``` <b>\n---\n# "*"'
SHOWS_ITS_WORDS = "import json, sys; print(json.dumps(sys.argv[1:]))"
TOKEN = "hf_" + "a1" * 16


@pytest.fixture
def sweep(monkeypatch):
    """Run ``raytrack sweep`` with stored trials in place of Tune's. Return the words that its one trial would get."""

    def run(command, parameters, *flags, saves=True):
        def fit(planned):
            (config,) = planned.schedule.configs()
            loop = trial(planned.folder, config=config)
            if saves:
                commit(loop, files("saved", weights="1"), 0.25)
            else:
                loop.report({"score": 1}, save=False)
            loop.finish()
            describe(planned.folder, by("score"))
            started.extend(planned.file.command.words(config, "trial_config.json"))
            return SimpleNamespace(errors=[])

        started = []
        monkeypatch.setattr(Sweep, "tuner", lambda planned: planned)
        monkeypatch.setattr(raytrack, "fit_or_resume", fit)
        monkeypatch.setattr(signals, "exit_on_ctrl_c", lambda: None)
        described = {"method": "grid", "metric": {"name": "score", "goal": "maximize"}, "command": command}
        described["parameters"] = {name: {"values": [value]} for name, value in parameters.items()}
        files(".", **{"runs.yaml": yaml.safe_dump(described), "train.py": SHOWS_ITS_WORDS})
        result = CliRunner().invoke(main, ["sweep", "runs.yaml", "--storage", ".", *flags], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return started

    return run


def card():
    return Path("out/README.md").read_text()


def blocks(language):
    body = card().split("---\n", 2)[2]
    return [token.content for token in MarkdownIt().parse(body) if token.type == "fence" and token.info == language]


def printed_by(script):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return json.loads(subprocess.check_output(["sh", "-c", script], env=os.environ | {"PATH": path}))


@pytest.mark.parametrize(
    ("macro", "flags"),
    [("${args}", []), ("${args}", ["--trainer", "trl"]), ("${args_no_hyphens}", []), ("${args_json_file}", [])],
)
def test_a_shell_gives_the_program_the_words_that_its_trial_got(sweep, monkeypatch, macro, flags):
    monkeypatch.setenv("MODEL", "small one")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    command = ["${interpreter}", "train.py", "--model=${envvar:MODEL}", "--t=${envvar:HF_TOKEN}", "a=${b}", macro]
    parameters = {"lr": 1e-5, "text": ODD, "layers": ["q", "v"], "group": {"size": 2}}
    started = sweep(command, parameters, *flags)
    monkeypatch.delenv("MODEL")
    export()
    assert printed_by(*blocks("sh")) == started[2:] and not Path("made").exists()
    assert TOKEN not in card() and yaml.safe_load(*blocks("yaml")) == parameters
    if macro == "${args_json_file}":
        assert json.loads(Path("trial_config.json").read_text()) == parameters


def test_a_script_that_reads_wandbs_config_is_given_it(sweep):
    sweep(["python", "train.py", "${args}"], {"lr": 1e-5})
    ProgramRun("id", None, None, False, "").store(local(Path("runs/t_1").resolve()))
    export()
    files(".", **{"train.py": "import os, json; print(json.dumps(open(os.environ['WANDB_SWEEP_PARAM_PATH']).read()))"})
    assert yaml.safe_load(printed_by(*blocks("sh"))) == {"lr": {"value": 1e-5}}


def test_it_has_the_score_and_the_commit_and_libraries_of_the_run_that_saved_it(sweep):
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com"]
    for words in (["init"], ["remote", "add", "origin", f"https://me:{TOKEN}@example.com/x"]):
        subprocess.run([*git, *words], check=True, capture_output=True)
    subprocess.run([*git, "commit", "--allow-empty", "-m", "First"], check=True, capture_output=True)
    head = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    sweep(["python", "train.py", "--api_key", "typed-out-1234", "${args}"], {"lr": 0.1})
    path = Path("runs/raytrack/sweep_file.json")
    record = json.loads(path.read_text())
    record["runs"].append({**record["runs"][0], "time": time.time(), "git_commit": "later", "libraries": {}})
    path.write_text(json.dumps(record))
    export()
    assert head in card() and re.search(r"^torch==\d", card(), re.M) and "`score` was 0.25" in card()
    assert TOKEN not in card() and "typed-out" not in card()


def test_the_card_says_that_its_trial_diverged_later(tmp_path):
    describe(tmp_path / "runs", by("score"))
    loop = trial()
    commit(loop, files("saved", weights="1"))
    loop.record(Decided("stop", "diverged", "diverged: the loss was not finite", time=time.time()))
    loop.finish()
    export()
    assert "The trial diverged later" in card()


def test_a_tuners_card_has_the_libraries_of_its_own_session(tmp_path):
    describe(tmp_path / "runs", by("score"))
    software.note(local(tmp_path / "runs"))
    commit(trial(), files("saved", weights="1"))
    export()
    assert "The model was trained with" in card() and f"torch=={torch.__version__}" in card()


def test_a_record_of_the_first_format_gives_its_command():
    sweep_of(files("saved", weights="1"), config={"lr": 0.1})
    record = {"command": ["python", "train.py", "--token=abc123def", "${args}"], "trainer": None}
    files("runs/raytrack", **{"sweep_file.json": json.dumps(record | {"parameters": [{"path": ["lr"]}]})})
    export()
    assert blocks("sh") == ["python train.py '--token=***' --lr=0.1\n"]


def test_a_fork_is_trained_as_its_parent_and_then_forked_again(sweep):
    sweep(["python", "train.py", "${args}"], {"lr": 0.1, "name": "a"})
    config = {"lr": 0.02, "name": "b c"}
    fork = trial(name="t_2", config=config)
    source = {"trial": "t_1", "name": "checkpoint_000000", "metrics": {"training_iteration": 1}}
    fork.record(Started(1, config, time.time(), source))
    fork.step = 1
    commit(fork, "saved", 0.5).finish()
    export()
    of_parent, of_fork = blocks("sh")
    assert printed_by(of_parent) == ["--lr=0.1", "--name=a"]
    subprocess.run(["sh", "-c", f"{sys.executable} -m {of_fork}"], check=True, capture_output=True)
    (request,) = Requests(local(Path("runs").resolve())).look().additions
    assert (request.config, request.source["trial"]) == (config, "t_1")


def test_a_script_that_only_logs_has_no_model(sweep):
    sweep(["python", "train.py", "${args}"], {"lr": 0.1}, saves=False)
    assert "only logs to W&B saves its own files" in refusal()


def test_a_tuners_card_has_its_config_without_secrets_and_users_text_stays_text():
    secrets = {"hub_token": "first1", "env": {"WANDB_API_KEY": "second2"}, "data": "s3://key:third/3@bucket/rows"}
    name = "<img src=x> `a` [b](c)"
    sweep_of(files("saved", weights="1"), name, config={"note": ODD, "pad_token": "<pad>", **secrets})
    export(experiment=name)
    _, front, body = card().split("---\n", 2)
    assert yaml.safe_load(front) == {"tags": ["raytrack"]} and "has no command" in body
    assert not re.search("first1|second2|third", card())
    config = yaml.safe_load(*blocks("yaml"))
    assert (config["note"], config["pad_token"]) == (ODD, "<pad>")
    assert set(re.findall(r"<(\w+)", MarkdownIt().render(body))) == {"h1", "h2", "p", "pre", "code"}
