"""GRPO with raytrack. The same loop runs as a Tune function and, under DDP, on Ray Train workers."""

import tempfile
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import raytrack
from raytrack import reduce, session
from raytrack.cli.demo.model import Policy, as_text, draw_prompts, is_sorted, pretrained

STEPS = 300
PROMPTS, GROUP = 16, 8  # Of each training step, over all ranks.
K = 8
VALIDATE_EVERY = 30
VALIDATION_PROMPTS = draw_prompts(128, torch.Generator().manual_seed(1234))
VALIDATION_IDS = [f"Sort {text}" for text in as_text(VALIDATION_PROMPTS)]


def train(config: dict[str, Any]) -> None:
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    steps, seed = config.get("steps", STEPS), config.get("seed", 0)
    policy, optimizer, done = start(config["lr"], seed)
    learner = torch.nn.parallel.DistributedDataParallel(policy) if ranks > 1 else policy
    timer = raytrack.Timer(total_steps=steps, every={"evaluate": VALIDATE_EVERY, "save": VALIDATE_EVERY})

    for step in range(done + 1, steps + 1):
        torch.manual_seed(hash((seed, config["lr"], step, rank)))  # A resumed trial draws what it would have.

        with timer("policy/rollout"):
            prompts = draw_prompts(max(1, PROMPTS // ranks)).to(device()).repeat_interleave(GROUP, 0)
            answers = policy.sample(prompts)
            rewards = is_sorted(prompts, answers).float().view(-1, GROUP)
            timer.count("tokens", answers.numel())

        with timer("policy/update"):
            advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
            loss = -(advantages.flatten() * learner(prompts, answers)).mean()
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
            optimizer.step()

        metrics = {"train": {"loss": reduce.mean(loss), "reward": reduce.mean(rewards.mean())}}
        rollouts = session.validation_rollouts(step, usual=2 * K, k=K, every=VALIDATE_EVERY)
        if not rollouts:
            session.report(metrics, timer=timer, wait=False)
            continue

        with timer("evaluate"):
            metrics["val"] = validate(policy, rollouts, rank, ranks)

        with tempfile.TemporaryDirectory() as folder:
            with timer("save"):
                state = {"policy": policy.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
                torch.save(state, f"{folder}/state.pt")
            session.report(metrics, checkpoint=folder if rank == 0 else None, timer=timer)


def start(lr: float, seed: int) -> tuple[Policy, torch.optim.Optimizer, int]:
    """The policy, its optimizer and the steps already done: from the checkpoint, if there is one."""
    checkpoint = session.get_checkpoint()
    policy = (Policy() if checkpoint else pretrained(seed)).to(device())
    optimizer = torch.optim.Adam(policy.parameters(), lr=lr)
    if checkpoint is None:
        return policy, optimizer, 0
    state = read(checkpoint)
    policy.load_state_dict(state["policy"])
    optimizer.load_state_dict(state["optimizer"])
    return policy, optimizer, state["step"]


def validate(policy: Policy, rollouts: int, rank: int = 0, ranks: int = 1) -> Any:
    """Score this rank's share of the validation prompts. The texts go with it, for the report to show."""
    prompts = VALIDATION_PROMPTS[rank::ranks].to(device()).repeat_interleave(rollouts, 0)
    answers = policy.sample(prompts)
    passed = is_sorted(prompts, answers).view(-1, rollouts)
    return reduce.rollouts(passed, prompt_ids=VALIDATION_IDS[rank::ranks], k=K, completions=as_text(answers))


def attempt(policy: Policy, prompts: Tensor, rollouts: int) -> Tensor:
    """Whether each rollout passed, with a row for each prompt."""
    repeated = prompts.to(device()).repeat_interleave(rollouts, 0)
    return is_sorted(repeated, policy.sample(repeated)).view(-1, rollouts)


def fresh_rollouts(checkpoint: Any, rollouts: int) -> Tensor:
    """For ``raytrack.revalidate``."""
    policy = Policy().to(device())
    policy.load_state_dict(read(checkpoint)["policy"])
    torch.seed()
    return attempt(policy, VALIDATION_PROMPTS, rollouts)


def read(checkpoint: Any) -> dict[str, Any]:
    with checkpoint.as_directory() as folder:
        return dict(torch.load(f"{folder}/state.pt", map_location=device(), weights_only=True))


def device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"
