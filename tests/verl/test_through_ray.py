"""Real verl, under real Tune. Only vLLM and the GPUs are stood in for."""

import json
import math
import os
import re
import shlex
import signal
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import psutil
import pytest
import ray
from click.testing import CliRunner
from ray import tune

import raytrack
from raytrack.cli import main
from raytrack.policy.objective import Objective
from raytrack.policy.retention import Keeping
from tests.command.trial import Trial
from tests.loops import eventually, first_time, notes
from tests.loops import sweep as tune_sweep
from tests.verl import task

COMMAND = ["${interpreter}", "-m", "verl.trainer.main_ppo", *task.OVERRIDES, "${args_no_hyphens}"]
RATE = "actor_rollout_ref.actor.optim.lr"


def sweep(rates, *flags, **keys):
    file = {"command": COMMAND, "method": "grid", "parameters": {RATE: {"values": rates}}, **keys}
    Path("sweep.yaml").write_text(json.dumps(file))
    words = ["sweep", "sweep.yaml", "--trainer", "verl", "--storage", "runs", "--k", "2", *flags]
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return raytrack.load("runs/sweep")


def dump(kind, trial_id, step):
    [path] = Path(kind).glob(f"*{trial_id}*/{step}.jsonl")
    return notes(path)


def check_against_the_dumps(rows):
    for row in (row for row in rows if row["val/pass_k"] is not None):
        by_digit = defaultdict(list)
        for one in dump("validations", row["trial_id"], row["global_step"]):
            by_digit[int(one["input"].split()[2])].append(one["score"])
        passes = {at: 1 - math.comb(own.count(0), 2) / math.comb(len(own), 2) for at, own in by_digit.items()}
        assert row["val/pass_k"] == pytest.approx(fmean(passes.values()))
        assert row["val/rollouts"] == sum(map(len, by_digit.values()))
        for source in ("digits/low", "high"):
            expected = fmean(value for digit, value in passes.items() if task.source_of(digit) == source)
            assert row[f"val/datasets/{source}/pass_k"] == pytest.approx(expected)


def left_over():
    """The processes of this test's programs, with those of their Rays."""
    found = []
    for process in psutil.process_iter(["environ", "name"]):
        variables = process.info["environ"] or {}
        if "RAYTRACK_TRAINER" in variables and variables.get("PWD") == str(Path.cwd()):
            found.append(process)
    return found


def check_that_nothing_is_left():
    eventually(lambda: not left_over() and ray.available_resources().get("GPU") == 2)
    assert not [*Path("checkpoints").rglob("raytrack-*")]


def test_a_sweep_file_runs_verl_and_its_pass_k_is_that_of_verls_own_dump(two_gpus):
    experiment = sweep([0.01], "--max-steps", "3", "--retries", "0")
    rows = experiment.history().to_pylist()
    assert [row["global_step"] for row in rows] == [0, 1, 2, 3]
    assert [row["global_step"] for row in rows if row["val/pass_k"] is not None] == [0, 2, 3]
    check_against_the_dumps(rows)
    assert [rows[step]["val/rollouts"] for step in (0, 2)] == [20, 40]  # The plan doubles them.
    assert rows[2]["actor/lr"] == 0.01 and rows[2]["timing/evaluate/mean"] == pytest.approx(rows[2]["timing_s/testing"])
    assert rows[2]["timing/train_step/generate/mean"] == pytest.approx(rows[2]["timing_s/gen"])

    assert sorted(one.global_step for one in experiment.checkpoints()) == [2, 3] and not experiment.verify()
    assert Path(experiment.best("val/pass_k").path, "actor/model_world_size_1_rank_0.pt").exists()
    outcomes, kept = experiment.outcomes().to_pylist(), experiment.completions().to_pylist()
    assert len(outcomes) == 15 and len({one["prompt_id"] for one in outcomes}) == 5
    written = {(one["input"].split()[2], one["output"], bool(one["score"])) for one in dump("validations", "", 3)}
    last = [one for one in kept if one["training_iteration"] == rows[3]["training_iteration"]]
    assert len(last) >= 5
    assert {(one["prompt_id"].split()[-3], one["completion"], one["passed"]) for one in last} <= written
    [cost] = experiment.costs().to_pylist()
    assert cost["gpus"] == 1 and cost["held_seconds"] > sum(row["timing_s/step"] for row in rows[1:])
    check_that_nothing_is_left()


def steps_of(experiment):
    steps = defaultdict(list)
    for row in experiment.history(["global_step"]).to_pylist():
        steps[row["trial_id"]].append(row["global_step"])
    return steps


def logs_of(trial_id):
    return [path.read_text() for path in sorted(Path("runs").glob(f"*/*{trial_id}*/output_*.log"))]


def prompts_at(trial_id, step):
    return sorted({one["input"] for one in dump("rollouts", trial_id, step)})


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_halving_runs_two_at_once_and_resumes_a_paused_trial(two_gpus):
    halving = ["--first-rung", "1", "--max-steps", "2"]
    command = [*COMMAND, "trainer.val_before_train=False"]
    # The last trial is sure to lose, so the one that was paused to make room for it goes on.
    metric = {"name": "actor/lr", "goal": "maximize"}
    experiment = sweep([0.03, 0.02, 0.01], "--retries", "0", *halving, command=command, metric=metric)
    rows, steps = experiment.history().to_pylist(), steps_of(experiment)
    assert [steps[one] for one in sorted(steps)] == [[1, 2], [1, 2], [1]]
    check_against_the_dumps(rows)
    firsts = [row for row in rows if row["trial_id"] in sorted(steps)[:2] and row["global_step"] == 1]
    assert max(row["timestamp"] - row["time_since_restore"] for row in firsts) < min(row["timestamp"] for row in firsts)
    assert any(len(logs := logs_of(one)) == 2 and "global step to 1" in logs[1] for one in steps)
    check_that_nothing_is_left()


class KillWorker(tune.Callback):
    """SIGKILL for the process that Tune runs the trial in, a step after its checkpoint."""

    def on_trial_result(self, iteration, trials, trial, result, **info):
        if result["global_step"] == 3 and first_time("killed"):
            assert len(left_over()) > 5
            os.kill(result["pid"], signal.SIGKILL)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_after_a_sigkill_each_step_is_recorded_once_and_verls_merger_reads_the_winner(two_gpus, tmp_path):
    import torch
    import transformers

    command = raytrack.as_command(COMMAND, trainer="verl", k=2)
    options = {"callbacks": [raytrack.TrackingCallback(), KillWorker()], "max_failures": 1, "config": {RATE: 0.01}}
    experiment = raytrack.load(tune_sweep(tune.with_resources(command, {"gpu": 1}), tmp_path / "runs", **options))
    [(trial_id, steps)] = steps_of(experiment).items()
    assert steps == list(range(7)) and len(logs_of(trial_id)) == 2
    assert re.search("global step to [24]", logs_of(trial_id)[1])
    assert len({prompt for step in range(1, 7) for prompt in prompts_at(trial_id, step)}) == 12  # None came twice.
    check_against_the_dumps(experiment.history().to_pylist())
    check_that_nothing_is_left()

    [last] = [one for one in experiment.checkpoints() if one.global_step == 6]
    optimizer = torch.load(f"{last.path}/actor/optim_world_size_1_rank_0.pt", weights_only=False)
    assert {int(one["step"]) for one in optimizer["state"].values()} == {6}
    folders = ["--local_dir", f"{experiment.best('val/pass_k').path}/actor", "--target_dir", "merged"]
    subprocess.run([sys.executable, "-m", "verl.model_merger", "merge", "--backend", "fsdp", *folders], check=True)
    before, after = (transformers.AutoModelForCausalLM.from_pretrained(one) for one in ("model", "merged"))
    saved = torch.load(f"{folders[1]}/model_world_size_1_rank_0.pt", weights_only=False)["lm_head.weight"]
    assert torch.equal(after.lm_head.weight, getattr(saved, "_local_tensor", saved).to(after.dtype))
    assert not torch.equal(after.lm_head.weight, before.lm_head.weight.to(after.dtype))


@pytest.mark.slow
@pytest.mark.ray
@pytest.mark.timeout(900)
def test_a_notice_brings_a_save_and_a_fork_of_that_has_its_own_rate(verl, tmp_path):
    """The command is a script, as verl's examples are. Tune is stood in for."""
    Path("run.sh").write_text(f'{sys.executable} -m verl.trainer.main_ppo {shlex.join(task.OVERRIDES)} "$@"')
    command = ["bash", "run.sh", "trainer.val_before_train=False", "${args_no_hyphens}"]
    trial = Trial(tmp_path, stop_at=1)
    trial.brief = replace(trial.brief, notice=True)
    [row] = trial.run(None, command, {RATE: 0.01}, gpus=[3], trainer="verl")
    assert row["actor/lr"] == 0.01 and "val" not in row and len(trial.saves) == 1

    fork = Trial(tmp_path)
    fork.latest, fork.saves = trial.latest, [*trial.saves]
    rows = fork.run(None, command, {RATE: 0.002, "trainer.total_training_steps": 3}, gpus=[3], trainer="verl")
    assert [(row["global_step"], row["actor/lr"], row["val"]["k"]) for row in rows] == [(2, 0.002, 4), (3, 0.002, 4)]
    assert not left_over() and not [*Path("checkpoints").rglob("raytrack-*")]


@pytest.mark.slow
@pytest.mark.ray
@pytest.mark.timeout(900)
def test_a_training_metric_earns_a_save_and_the_first_trials_sampling_holds(verl, tmp_path):
    from raytrack.integrations.common.validation_terms import Agreement, Terms

    trial = Trial(tmp_path)
    trial.brief = replace(trial.brief, keeping=Keeping(Objective("training/global_step", "min"), 1))
    first = Terms({"temperature": 0.5, "top_p": 1.0, "top_k": -1, "n": 2}, k=2)
    Agreement(trial.folder, trial.brief.claim, "sampling").join(first)
    config = {"trainer.val_before_train": False, "trainer.total_training_steps": 3, "trainer.test_freq": -1}
    rows = trial.run(None, COMMAND, config, gpus=[3], trainer="verl")
    stored = [json.loads((trial.folder / name).read("raytrack.json"))["step"] for name in trial.saves]
    assert stored == [1, 3] and rows[-1]["val"]["k"] == 2
    assert rows[-1]["val"]["sampling"].startswith("temperature=0.5,")
