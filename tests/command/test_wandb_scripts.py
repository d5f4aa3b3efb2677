"""Scripts that know only W&B, run with its real client."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from raytrack.command.process.program import ProgramFailed, Unfit
from tests.command.trial import Trial
from tests.integrations.wandb import wandb_server

BEHIND_TEE = ["sh", "-c", "python train.py | tee log"]


def script(trial, text):
    return trial.write("train.py", text)


@pytest.mark.parametrize("mode", ["offline", "disabled"])
def test_rows_are_made_as_wandb_makes_them(mode, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", mode)
    text = """
        import numpy, wandb
        run = wandb.init()
        wandb.log({"loss": 3}, commit=False)
        wandb.log({"val": {"loss": numpy.float32(0.5)}, "done": True, "weights": wandb.Histogram([1, 2])})
        run.log({"loss": 2}, step=10)
        run.log({"val": {"loss": 0.25}}, step=10)
        run.log({"loss": 9}, step=5)
        run.log({"loss": 1}, step=20)
        run.summary["val.loss"] = 0.25
        run.summary.test = 7
    """
    assert script(Trial(tmp_path, metric="val.loss"), text).run() == [
        {"loss": 3, "val.loss": 0.5, "logged/done": True},
        {"global_step": 10, "logged_step": 10, "loss": 2, "val.loss": 0.25},
        {"global_step": 20, "logged_step": 20, "loss": 1},
        {"test": 7},
    ]


def test_a_script_without_an_account_gets_its_config_and_may_score_in_the_summary_alone(tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    text = """
        import wandb
        wandb.login()
        with wandb.init(project="own", config={"lr": 1.0}) as run:
            run.summary["score"] = 0
            run.summary.update({"score": 2 * wandb.config.lr})
    """
    assert script(Trial(tmp_path, metric="score"), text).run(None, BEHIND_TEE, {"lr": 4}) == [{"score": 8}]
    assert len(list(tmp_path.glob("wandb/offline-run-*"))) == 1


def test_a_script_that_reads_neither_its_arguments_nor_the_config_is_refused(tmp_path):
    trial = script(Trial(tmp_path, metric="score"), "import wandb; wandb.init(config={'lr': 1}).log({'score': 1})")
    with pytest.raises(Unfit, match="never gets lr"):
        trial.run(None, BEHIND_TEE, {"lr": 4})


def test_the_summary_of_a_script_that_fails_is_no_score(tmp_path):
    text = "import wandb; run = wandb.init(); run.log({'loss': 1}); run.summary['score'] = 0; 1 / 0"
    trial = script(Trial(tmp_path, metric="score"), text)
    with pytest.raises(ProgramFailed, match="ZeroDivisionError"):
        trial.run(None, BEHIND_TEE)
    assert trial.rows == [{"loss": 1}]


def test_a_stopped_script_ends_at_its_next_log(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setattr("raytrack.command.process.program._GRACE_SECONDS", 60)
    text = """
        import time, wandb
        wandb.init()
        try:
            while True:
                wandb.log({"loss": 1})
                time.sleep(0.01)
        finally:
            open("unwound", "w")
    """
    assert len(script(Trial(tmp_path, stop_at=3), text).run()) == 3 and (tmp_path / "unwound").exists()


def test_only_rank_0_logs(tmp_path):
    trial = script(Trial(tmp_path), "import os, wandb; wandb.init().log({'rank': os.environ['RANK']})")
    assert trial.run(None, ["sh", "-c", "RANK=1 python train.py & RANK=0 python train.py; wait"]) == [{"rank": "0"}]
    assert len(list(tmp_path.glob("wandb/offline-run-*"))) == 1


def test_a_script_with_reports_of_its_own_adds_only_new_names_to_its_last_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    text = """
        import os, wandb
        wandb.init()
        os.mkdir("save")
        open("save/weights", "w").write("1")
        for step in (1, 2):
            wandb.log({"loss": step})
            session.report({"loss": step}, "save", step=step)
        wandb.log({"loss": 0, "test": 5})
    """
    trial = Trial(tmp_path, metric="test")
    assert trial.run(text) == [{"global_step": 1, "loss": 1}, {"global_step": 2, "loss": 2}, {"test": 5}]
    assert trial.notes[-1].step == 2


@pytest.mark.ray
def test_each_trial_is_one_run_with_each_step_once(own_cluster, tmp_path):
    Path(tmp_path, "train.py").write_text("""
import os, wandb
run = wandb.init(project="ignored", id="ignored")
for step in range(1, 5):
    if step == 3 and run.config.x == 1 and not os.path.exists("failed"):
        open("failed", "w")
        raise RuntimeError
    run.log({"val_loss": run.config.x / step})
""")
    file = {"program": "train.py", "method": "grid", "project": "tests", "metric": {"name": "val_loss"}}
    Path(tmp_path, "sweep.yaml").write_text(json.dumps(file | {"parameters": {"x": {"values": [2, 1]}}}))
    command = [sys.executable, "-m", "raytrack", "sweep", "sweep.yaml", "--storage", "runs"]
    with wandb_server.WandbServer() as server, pytest.MonkeyPatch.context() as patch:
        patch.delenv("WANDB_SERVICE", raising=False)
        for name, value in server.env.items():
            patch.setenv(name, value)
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0 and "x=1" in done.stdout.partition("Winner")[2], done.stdout + done.stderr
        assert Path(tmp_path, re.search(r"wandb.run.dir is in (.*)\.", done.stdout)[1]).is_dir()
        runs = sorted(server.runs.values(), key=lambda run: run.summary["best/score"])
    assert [[row["val_loss"] for row in run.rows] for run in runs] == [[x / n for n in (1, 2, 3, 4)] for x in (1, 2)]
