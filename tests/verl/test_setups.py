"""Real verl with a critic, with LoRA, on a bucket and under a rehearsal. Only vLLM and the GPUs are stood in for."""

import io
import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from raytrack.cli import main
from tests.stacks.project import StackTrial
from tests.verl.test_through_ray import COMMAND, RATE, left_over

pytestmark = [pytest.mark.slow, pytest.mark.stacks, pytest.mark.ray, pytest.mark.timeout(900)]
_OF_THE_CRITIC = """strategy=fsdp2 fsdp.strategy=fsdp2 fsdp.use_torch_compile=False ppo_micro_batch_size_per_gpu=8
    model.path=model model.use_remove_padding=False model.enable_gradient_checkpointing=False"""
CRITIC = [
    *(f"critic.{setting}" for setting in _OF_THE_CRITIC.split()),
    "+critic.model.override_config.attn_implementation=eager",
    "algorithm.adv_estimator=gae",
]
# The rig's sampler takes whole weights, so verl merges the adapter for it. The checkpoints have the two apart.
LORA = ["actor_rollout_ref.model.lora_rank=4", "actor_rollout_ref.model.lora.merge=True"]


def saved(trial, step, path):
    import torch

    return torch.load(io.BytesIO((trial.folder / trial.by_step[step]).read(path)), weights_only=False)


def test_a_critic_and_a_lora_actor_pause_and_resume_on_a_bucket(verl, tmp_path, server, monkeypatch):
    monkeypatch.setenv("VERL_USE_EXTERNAL_MODULES", "verl_cpu,verl_critic")
    command = [*COMMAND, *CRITIC, *LORA, "trainer.val_before_train=False", "trainer.total_training_steps=3"]
    folder = server("s3").bucket / "verl" / "trial"
    paused = StackTrial(tmp_path, "val/pass_k", pause_at=2, folder=folder)
    paused.run(None, command, {RATE: 0.01}, gpus=[0], trainer="verl")
    assert paused.steps[:2] == [1, 2] and 0 <= paused.rows[1]["val"]["pass_k"] <= 1

    resumed = StackTrial(tmp_path, "val/pass_k", earlier=paused, folder=folder)
    resumed.run(None, command, {RATE: 0.01}, gpus=[0], trainer="verl")
    assert resumed.steps == [3] and "critic/vf_loss" in resumed.rows[0]
    for role in ("actor", "critic"):
        optimizer = saved(resumed, 3, f"{role}/optim_world_size_1_rank_0.pt")
        assert {int(state["step"]) for state in optimizer["state"].values()} == {3}

    # Each start draws a new adapter, and one step of Adam moves a weight by about its rate.
    before, after = (saved(resumed, step, "actor/model_world_size_1_rank_0.pt") for step in (2, 3))
    moves = [(after[name] - before[name]).abs().max() for name in before if "lora_A" in name]
    assert 0 < max(moves) < 0.02
    assert not left_over() and not [*Path("checkpoints").rglob("raytrack-*")]


def test_a_rehearsal_resumes_verl_and_finds_no_problem(two_gpus):
    command = [*COMMAND, "trainer.val_before_train=False", "trainer.total_training_steps=20"]
    file = {"command": command, "method": "grid", "parameters": {RATE: {"values": [0.01]}}}
    Path("sweep.yaml").write_text(json.dumps(file))
    words = ["sweep", "sweep.yaml", "--trainer", "verl", "--storage", "runs", "--k", "2", "--rehearse"]
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    assert result.exit_code == 0 and "found no problem" in result.output, result.output
    assert "A restart:" in result.output and not [*Path("runs").glob("rehearsal-*")]
