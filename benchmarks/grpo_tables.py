"""Train the demo's model with GRPO under random configurations, and write a table that a sweep can be replayed from.

A table is an ``.npz`` file of these arrays, each with a row for every configuration:

- ``usual`` and ``hard``: each validation prompt's exact chance of passing, before training and after each twentieth of
  it, stored as ``255 * sqrt(chance)``. The hard prompts are the quarter that the first model finds hardest.
- ``train_passes``: how many rollouts of each training prompt passed, at each step.
- ``config_<name>``: a hyperparameter.
"""

import argparse
import copy
import math
from pathlib import Path

import numpy as np
import torch

from benchmarks import groups
from raytrack.cli.demo.grpo import PROMPTS, STEPS
from raytrack.cli.demo.model import DIGITS, Policy, draw_prompts

VALIDATIONS, VALIDATION_PROMPTS, FIRST_ACCURACY = 20, 128, 0.1
_PLACES = 10 ** torch.arange(DIGITS - 1, -1, -1)

# Each has one right answer, so the chance of passing is that answer's probability.
TASKS = {
    "sort": lambda x: x.sort().values,
    "running_max": lambda x: x.cummax(1).values,
    "differences": lambda x: (x - x.roll(1, 1)).abs(),
    "ranks": lambda x: (x[:, :, None] > x[:, None, :]).sum(2),
    "rotate": lambda x: x.gather(1, (torch.arange(DIGITS) + x[:, :1]) % DIGITS),
    "times_seven": lambda x: (7 * (x * _PLACES).sum(1, keepdim=True) // _PLACES % 10).flip(1),
    "medians": lambda x: torch.stack([x, x.roll(1, 1), x.roll(-1, 1)]).median(0).values,
    "evens_first": lambda x: x.gather(1, (x % 2).argsort(stable=True)),
    "pair_sums": lambda x: (x + x.roll(1, 1)) % 10,
    "counts": lambda x: (x[:, :, None] % 3 == x[:, None, :] % 3).sum(2),
    "below_max": lambda x: x.amax(1, keepdim=True) - x,
    "products": lambda x: x * x.roll(1, 1) % 10,
    "mirrored_min": lambda x: x.minimum(x.flip(1)),
    "from_first": lambda x: (x - x[:, :1]).abs(),
    "means": lambda x: (x + x.flip(1)) // 2,
    "pointers": lambda x: x.gather(1, x % DIGITS),
    "larger_before": lambda x: (x[:, :, None] < x[:, None, :]).tril().sum(2),
}


def draw_config(rng):
    def rarely_large(off):
        return 0.0 if rng.random() < off else math.exp(rng.uniform(math.log(1e-3), math.log(0.3)))

    return {
        "lr": math.exp(rng.uniform(math.log(1e-5), math.log(3e-3))),
        "kl": rarely_large(0.3),
        "entropy": rarely_large(0.5),
        "warmup": 0.0 if rng.random() < 0.5 else rng.uniform(0, 0.3),
        "cosine": int(rng.integers(2)),
        "divide_by_std": int(rng.integers(2)),
        "temperature": float(rng.choice([0.8, 1, 1, 1.2])),
    }


@torch.no_grad()
def chances(policy, task, prompts):
    return policy(prompts, task(prompts)).exp()


def warm_start(task):
    """Supervised steps, until a tenth of the rollouts pass."""
    policy, probe = Policy(), draw_prompts(256)
    optimizer = torch.optim.Adam(policy.parameters(), lr=3e-3)
    for step in range(5000):
        if step % 5 == 0 and chances(policy, task, probe).mean() >= FIRST_ACCURACY:
            break
        prompts = draw_prompts(64)
        optimizer.zero_grad()
        (-policy(prompts, task(prompts)).mean()).backward()
        optimizer.step()
    return policy


def update(policy, first, optimizer, config, task, prompts, done):
    """One GRPO step, ``done`` of the way through training. Returns each prompt's passes."""
    rate = config["lr"] * min(1, done / config["warmup"] if config["warmup"] else 1)
    optimizer.param_groups[0]["lr"] = rate * ((1 + math.cos(math.pi * done)) / 2 if config["cosine"] else 1)
    answers = groups.sample(policy, prompts, config["temperature"]).clone()
    rewards = (answers == task(prompts)[..., None]).all(1).float()
    advantages = rewards - rewards.mean(1, keepdim=True)
    if config["divide_by_std"]:
        advantages = advantages / (rewards.std(1, keepdim=True) + 1e-4)
    logs = groups.log_chances(policy, prompts, answers)
    # The entropy bonus and the KL penalty enter as rewards of the sampled answers.
    with torch.no_grad():
        drift = logs - groups.log_chances(first, prompts, answers) if config["kl"] else 0
        extra = -(config["entropy"] * logs + config["kl"] * drift) / DIGITS
    optimizer.zero_grad()
    (-((advantages + extra - extra.mean(1, keepdim=True)) * logs).mean()).backward()
    torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0, foreach=True)
    optimizer.step()
    return rewards.sum(1)


def make(name, configs=96, steps=STEPS):
    seed, task = list(TASKS).index(name), TASKS[name]
    torch.manual_seed(seed)
    first, rng = warm_start(task), np.random.default_rng(seed)
    pool, batches = draw_prompts(4 * VALIDATION_PROMPTS), draw_prompts(steps * PROMPTS).view(steps, PROMPTS, -1)
    hard = pool[chances(first, task, pool).argsort()[:VALIDATION_PROMPTS]]
    prompts = torch.cat([draw_prompts(VALIDATION_PROMPTS), hard])
    drawn, curves, passes = [draw_config(rng) for _ in range(configs)], [], []
    for config in drawn:
        policy = copy.deepcopy(first)
        optimizer = torch.optim.Adam(policy.parameters(), fused=True)
        curves.append(chances(policy, task, prompts))
        for step, batch in enumerate(batches, 1):
            passes.append(update(policy, first, optimizer, config, task, batch, step / steps))
            if step % (steps // VALIDATIONS) == 0:
                curves.append(chances(policy, task, prompts))
    stored = (255 * torch.stack(curves).sqrt()).round().byte().view(configs, VALIDATIONS + 1, 2, -1).numpy()
    return {
        "usual": stored[:, :, 0],
        "hard": stored[:, :, 1],
        "train_passes": torch.stack(passes).byte().view(configs, steps, -1).numpy(),
        **{f"config_{key}": np.array([config[key] for config in drawn], np.float32) for key in drawn[0]},
    }


def main():
    parser = argparse.ArgumentParser(description="Write a table of real GRPO runs for each task.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("tasks", nargs="+", choices=TASKS, metavar="TASK", help=f"of {', '.join(TASKS)}")
    parser.add_argument("--steps", type=int, default=STEPS, help=f"a multiple of {VALIDATIONS}")
    args = parser.parse_args()
    if args.steps < 1 or args.steps % VALIDATIONS:
        parser.error(f"--steps must be a multiple of {VALIDATIONS}")
    torch.set_num_threads(1)
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.tasks:
        np.savez_compressed(args.folder / f"grpo_{name}.npz", **make(name, steps=args.steps))


if __name__ == "__main__":
    main()
