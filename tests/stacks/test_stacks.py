"""DeepSpeed and FSDP2 under transformers and TRL, as the program of a trial. Tune is stood in for."""

import itertools
import shutil

import pytest
import torch

from raytrack.command.process.program import ProgramFailed
from raytrack.metrics.lookup import find
from tests.stacks.launchers import DEEPSPEED, STACKS, needs_deepspeed
from tests.stacks.project import RATE, STEPS

FURTHER = [pytest.mark.slow, pytest.mark.stacks]
ON_GPUS = [*FURTHER, pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")]
IN_MAKE_TEST = ("fsdp2_sharded", "transformers", "full")
SETUPS = [
    *itertools.product(STACKS, ["transformers", "trl"], ["full", "lora"]),
    *itertools.product(["zero2_own_optimizer", "zero2_own_schedule"], ["transformers"], ["full"]),
    *itertools.product(["zero0", "zero2_offload", "zero3_offload"], ["transformers"], ["bf16"]),
    *itertools.product(["zero2", "zero3", "fsdp2"], ["trl"], ["bf16"]),
    *itertools.product(["zero2", "zero3_sharded", "fsdp2"], ["trl"], ["moving_reference"]),
]
VARIANTS = {
    "full": {},
    "lora": {"lora": True},
    "bf16": {"bf16": True},
    "moving_reference": {"sync_ref_model": True, "ref_model_sync_steps": 1},
}


def further(test):
    return pytest.mark.slow(pytest.mark.stacks(test))


def cases():
    for setup in SETUPS:
        if setup == IN_MAKE_TEST:
            yield pytest.param(*setup, "cpu")
        else:
            yield pytest.param(*setup, "cpu", marks=FURTHER)
        yield pytest.param(*setup, "cuda", marks=ON_GPUS)


@pytest.mark.parametrize("stack, trainer, variant, device", list(cases()))
def test_a_trial_scores_pauses_outlasts_a_kill_and_forks(project, stack, trainer, variant, device):
    settings = VARIANTS[variant]
    if stack == "zero2_own_schedule":
        settings = {"warmup_steps": 4}
    project = project(stack, trainer, device, **settings)
    bare = project.run_bare()
    assert (bare.backend == "DEEPSPEED") == needs_deepspeed(stack) and bare.backend in ("DEEPSPEED", "FSDP")

    paused = project.run(project.trial(pause_at=2))
    assert paused.steps[:2] == [1, 2] and find(project.metric, paused.rows[1]) >= 0
    assert any(paused.path_of(2).glob("*config.json")) and (paused.path_of(2) / "tokenizer.json").exists()

    killed = project.trial(paused)
    with pytest.raises(ProgramFailed) as failure:
        project.run(killed, die_at=5)
    assert killed.steps == [3, 4], failure.value

    last = project.run(project.trial(killed))
    resumed = project.ended()
    assert last.steps == [5, 6] and find(project.metric, last.rows[-1]) >= 0 and STEPS in last.by_step
    assert resumed.weights == bare.weights

    project.run(project.trial(last, start=2), learning_rate=RATE / 100)
    fork = project.ended()
    assert fork.rates == pytest.approx({step: bare.rates[step] / 100 for step in range(3, STEPS + 1)})
    assert fork.weights != bare.weights


@further
@pytest.mark.parametrize("stack", ["zero2", "zero3", "zero2_own_optimizer", "zero2_own_schedule", "fsdp2_sharded"])
def test_a_start_from_the_scripts_checkpoint_has_the_configs_rate(project, stack):
    project = project(stack, "transformers", warmup_steps=4)
    base = project.run(project.trial())
    rates = project.ended().rates
    shutil.move(base.path_of(2), project.root / "base")
    shutil.rmtree(base.folder.path)
    project.run(project.trial(), learning_rate=RATE / 100, resume_from_checkpoint="base")
    assert project.ended().rates == pytest.approx({step: rates[step] / 100 for step in range(3, STEPS + 1)})


@further
def test_a_fork_of_a_checkpoint_that_does_not_describe_its_optimizer_has_the_new_rate_and_clipping(project):
    """Such are the checkpoints that earlier releases wrote under DeepSpeed."""
    project = project("zero2", "transformers")
    parent = project.run(project.trial(pause_at=2))
    file = parent.path_of(2) / "raytrack.pt"
    ranks = torch.load(file, weights_only=False)
    for rank in ranks:
        rank["configured"] = {"model": []}
        rank["fingerprint"] = {"model": rank["fingerprint"]["model"]}
    torch.save(ranks, file)
    project.run(project.trial(parent), learning_rate=0.0006, max_grad_norm=0.5)
    fork = project.ended()
    assert fork.rates == pytest.approx({3: 0.0004, 4: 0.0003, 5: 0.0002, 6: 0.0001}) and fork.clipping == 0.5


def of_rank_1(checkpoint):
    [file] = checkpoint.glob("global_step*/*zero_pp_rank_1_*optim_states.pt")
    return file


@further
@pytest.mark.parametrize(
    "stack, part, named",
    [
        ("zero2", "base_optimizer_state", "optimizer.state.0.exp_avg"),
        ("zero2", "single_partition_of_fp32_groups", "deepspeed.master_weights.0"),
        ("zero3", "optimizer_state_dict", "deepspeed.state.0.exp_avg"),
        ("zero3", "fp32_flat_groups", "deepspeed.model.embed_tokens.weight"),
    ],
)
def test_a_resume_notices_one_ranks_stale_piece_of_deepspeeds_state(project, monkeypatch, stack, part, named):
    project = project(stack, "transformers")
    first = project.run(project.trial(pause_at=4))
    monkeypatch.syspath_prepend(DEEPSPEED)  # The files hold objects of its classes.
    stale = torch.load(of_rank_1(first.path_of(2)), weights_only=False)
    saved = torch.load(of_rank_1(first.path_of(4)), weights_only=False)
    saved["optimizer_state_dict"][part] = stale["optimizer_state_dict"][part]
    torch.save(saved, of_rank_1(first.path_of(4)))
    with pytest.raises(ProgramFailed, match=f"(?s)did not restore.*{named}"):
        project.run(project.trial(first))


@further
@pytest.mark.parametrize("part, named", [("pytorch_model_fsdp_0", "model.model"), ("optimizer_0", "optimizer.state")])
def test_a_resume_notices_one_ranks_stale_shards_of_fsdp(project, part, named):
    project = project("fsdp2_sharded", "transformers")
    first = project.run(project.trial(pause_at=4))
    shutil.copy(first.path_of(2) / part / "__1_0.distcp", first.path_of(4) / part)
    with pytest.raises(ProgramFailed, match=f"did not restore '{named}"):
        project.run(project.trial(first))
