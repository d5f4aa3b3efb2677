"""A sweep file's metric and ``early_terminate``, on real Tune, with a program that saves nothing."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from raytrack.cli import main

PROGRAM = """
import sys
from raytrack import session

x = float(sys.argv[1].partition("=")[2])
for step in range(1, 13):
    session.report({"val_loss": x / step} if step % 3 == 0 else {"train_loss": 1.0})
"""
FILE = (
    "program: train.py\nmethod: grid\nraytrack: {storage: runs, concurrent: 1}\nparameters: {x: {values: [1, 2, 3]}}\n"
)


@pytest.fixture(autouse=True)
def project(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(PROGRAM)


def run(text):
    Path("sweep.yaml").write_text(text)
    return CliRunner().invoke(main, ["sweep", "sweep.yaml"], catch_exceptions=False)


def test_a_misspelt_metric_is_mended_and_trials_are_cut_at_their_second_validation(said):
    text = FILE + "early_terminate: {type: hyperband, max_iter: 6, s: 1}\nmetric: {name: val/loss}"
    refused = run(text)
    assert refused.exit_code == 1 and "the program reports 'val_loss'" in refused.output

    result = run(text.replace("val/loss", "val_loss"))
    assert result.exit_code == 0 and "x=1" in next(line for line in result.output.splitlines() if "Winner" in line)
    (last,) = Path("runs/sweep").glob("*x=3*/result.json")
    row = json.loads(last.read_text().splitlines()[-1])
    assert row["training_iteration"] == 6 and not said("has no checkpoint")
    assert "ranks 3 of 3 at validation 2" in CliRunner().invoke(main, ["why", "runs/sweep", row["trial_id"]]).output


@pytest.mark.slow
def test_a_metric_like_no_other_ends_the_sweep_with_its_first_trial():
    result = run(FILE + "metric: {name: f1, goal: maximize}")
    assert result.exit_code == 1 and "Correct metric.name" in result.output and "'val_loss'" in result.output
    assert not any(path.stat().st_size for path in Path("runs/sweep").glob("*x=3*/result.json"))


@pytest.mark.slow
def test_a_file_with_no_metric_runs_unranked(said):
    result = run(FILE.replace("1, 2, 3", "1"))
    assert result.exit_code == 0 and "pass_k" not in result.output and not said("pass_k")
