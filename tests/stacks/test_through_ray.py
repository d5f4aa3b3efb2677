"""The stacks under ``raytrack sweep`` and real Tune. The referee has more, with torchrun as their launcher."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

import raytrack
from raytrack.cli import main
from tests.stacks.project import RATE, STEPS

pytestmark = [pytest.mark.slow, pytest.mark.stacks, pytest.mark.usefixtures("in_its_folder")]

# The real client, without a server behind it. The trainer has the server's settings, and samples alone.
USES_A_SERVER = """
import contextlib, os, sys, time
from trl.generation.vllm_client import VLLMClient
from tests.integrations import tiny

def join():
    open(f"joined-{os.getpid()}", "w").close()
    raise ConnectionError

client = VLLMClient.__new__(VLLMClient)
client.base_url, client.get_server_info = "http://localhost:8000", join
with contextlib.suppress(ConnectionError):
    client.init_communicator()
if sys.argv[1] == "stay":
    time.sleep(600)
trainer = tiny.reinforced("output", max_steps=1, learning_rate=float(sys.argv[2].partition("=")[2]))
trainer.args.use_vllm, trainer.args.vllm_mode = True, "server"
trainer.train()
"""


@pytest.fixture
def in_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*words):
    return CliRunner().invoke(main, words, catch_exceptions=False)


def sweep(command, rates, *flags, **keys):
    file = {"command": command, "method": "grid", "parameters": {"learning_rate": {"values": rates}}, **keys}
    Path("sweep.yaml").write_text(json.dumps(file))
    return run("sweep", "sweep.yaml", "--storage", "runs", "--retries", "0", *flags)


def test_halving_pauses_a_trial_under_zero_3_and_a_fork_has_its_own_rate(project, own_cluster):
    project = project("zero3", "transformers")
    bare = project.run_bare()
    # A higher loss is sure to come with a lower rate, so the first trial is resumed from its rung.
    arguments = (project.command, [RATE, 1e-5, 1e-6], "--trainer", "transformers", "--concurrent", "1")
    options = {"metric": {"name": "eval_loss", "goal": "minimize"}}
    result = sweep(*arguments, "--first-rung", "2", "--max-steps", str(STEPS), **options)
    assert result.exit_code == 0, result.output
    best = raytrack.load("runs/sweep").best("eval_loss")
    assert best.config == {"learning_rate": RATE} and project.ended(RATE).weights == bare.weights
    assert len([*Path(best.path).parent.glob("output_*.log")]) > 1

    [early, *_] = sorted(raytrack.load("runs/sweep").checkpoints(), key=lambda checkpoint: checkpoint.global_step)
    added = run("add", "runs/sweep", "learning_rate=0.02", "--from", f"{early.trial_id}/{Path(early.path).name}")
    assert added.exit_code == 0, added.output
    result = sweep(*arguments, "--first-rung", "2", "--max-steps", str(STEPS), **options)
    assert result.exit_code == 0, result.output
    later_steps = range(early.global_step + 1, STEPS + 1)
    assert project.ended(0.02).rates == pytest.approx({step: 2 * bare.rates[step] for step in later_steps})


def test_a_second_program_is_refused_before_it_joins_a_vllm_server_that_is_in_use(cluster):
    Path("train.py").write_text(USES_A_SERVER)
    result = sweep(["${interpreter}", "train.py", "stay", "${args}"], [0.1, 0.2], "--trainer", "trl")
    assert result.exit_code == 1 and "to the one vLLM server at localhost:8000" in result.output, result.output
    assert "--concurrent 1" in result.output and len([*Path().glob("joined-*")]) == 1


def test_programs_may_use_one_vllm_server_in_turn(cluster):
    Path("train.py").write_text(USES_A_SERVER)
    command = ["${interpreter}", "train.py", "train", "${args}"]
    result = sweep(command, [0.1, 0.2], "--trainer", "trl", "--concurrent", "1")
    assert result.exit_code == 0 and len([*Path().glob("joined-*")]) == 2, result.output
