"""Real GRPO sweeps through Tune at equal spending: plan_sweep, and ASHA with our aids.

Both run one loop, reuse actors, validate by raytrack's plan, and end with six finalists. Each winner is then scored by
its exact pass@4 on the validation prompts. CPU time is the whole machine's, so keep it otherwise idle.
"""

import argparse
import copy
import os
import tempfile
from functools import partial

import numpy as np
import torch
from ray import tune
from ray.tune.schedulers import ASHAScheduler

import raytrack
from benchmarks.common import busy_seconds, start_ray, table
from benchmarks.grpo_tables import TASKS, chances, update, warm_start
from raytrack import session
from raytrack.cli.demo import grpo
from raytrack.cli.demo.model import Policy, draw_prompts
from raytrack.passk.paired import students_t
from raytrack.policy.plan import late_schedule
from raytrack.scheduling.ladder import rungs_of

BUDGET, STEPS, UPDATES_A_STEP, K, METRIC = 8, 30, 5, 4, "val/pass_k"
SPACE = {
    "lr": tune.loguniform(1e-5, 1e-2),
    "kl": tune.loguniform(1e-3, 0.3),
    "entropy": tune.loguniform(1e-3, 0.3),
    "cosine": tune.choice([0, 1]),
}
FIXED = {"warmup": 0, "divide_by_std": 1, "temperature": 1.0}
ASHA_SHAPE, ASHA_TRIALS = (STEPS // 10, 4), 24  # The best for this budget in replays.
FIRST_SEED = 100


def rollouts(policy, task, count):
    prompts = grpo.VALIDATION_PROMPTS.repeat_interleave(count, 0)
    return (policy.sample(prompts) == TASKS[task](prompts)).all(-1).view(-1, count)


def policy_of(checkpoint):
    policy = Policy()
    policy.load_state_dict(grpo.read(checkpoint)["policy"])
    return policy


def fresh_rollouts(task, checkpoint, count):
    torch.seed()
    return rollouts(policy_of(checkpoint), task, count)


def train(config):
    first, task = Policy(), config["task"]
    first.load_state_dict(torch.load(config["first"]))
    policy = copy.deepcopy(first)
    state = {"policy": policy, "optimizer": torch.optim.Adam(policy.parameters(), fused=True)}
    saved = grpo.read(checkpoint) if (checkpoint := session.get_checkpoint()) else {"step": 0}
    for name in state.keys() & saved.keys():
        state[name].load_state_dict(saved[name])
    for step in range(saved["step"] + 1, STEPS + 1):
        for at in range((step - 1) * UPDATES_A_STEP + 1, step * UPDATES_A_STEP + 1):
            prompts, done = draw_prompts(grpo.PROMPTS, torch.Generator().manual_seed(at)), at / STEPS / UPDATES_A_STEP
            update(policy, first, state["optimizer"], config | FIXED, TASKS[task], prompts, done)
        if step not in config["validate_at"]:
            session.report({}, wait=False)
            continue
        with tempfile.TemporaryDirectory() as folder:
            torch.save({name: one.state_dict() for name, one in state.items()} | {"step": step}, f"{folder}/state.pt")
            session.report({"val": raytrack.score_rollouts(rollouts(policy, task, 2 * K), k=K)}, folder)


def plan(seed, earlier):
    return {**raytrack.plan_sweep(BUDGET, STEPS, seed=seed)}, [STEPS // 10, 3 * STEPS // 10]


def asha(seed, earlier):
    """It gets as many trials as the budget has bought on average, in its ``earlier`` sweeps."""
    np.random.seed(seed)
    _, spent, trials, _ = np.sum([[0, BUDGET, ASHA_TRIALS, 0], *earlier], axis=0)
    grace, factor = ASHA_SHAPE
    scheduler = ASHAScheduler(metric=METRIC, mode="max", max_t=STEPS, grace_period=grace, reduction_factor=factor)
    return {"scheduler": scheduler, "num_samples": round(BUDGET * trials / spent)}, rungs_of(STEPS, grace, factor)


def sweep(name, task, root, options, rungs):
    cpu = busy_seconds()
    analysis = tune.run(
        train,
        config={**SPACE, "task": task, "first": f"{root}/first.pt", "validate_at": late_schedule(rungs, STEPS).at},
        checkpoint_config=tune.CheckpointConfig(checkpoint_score_attribute=METRIC),
        callbacks=[raytrack.TrackingCallback()],
        name=name,
        storage_path=root,
        reuse_actors=True,
        verbose=0,
        **options,
    )
    winner = raytrack.revalidate(analysis, partial(fresh_rollouts, task)).checkpoint
    cpu, history = busy_seconds() - cpu, raytrack.load(analysis).history(superseded=True)
    score = (1 - (1 - chances(policy_of(winner), TASKS[task], grpo.VALIDATION_PROMPTS)) ** K).mean().item()
    # As in the replays, a validation costs a ninth of a twentieth of a training, and the finalists 36 validations.
    trainings = len(history) / STEPS + (len(history[METRIC].drop_null()) + 36) / 9 / 20
    return [100 * score, trainings, len(analysis.trials), cpu]


def with_interval(values):
    half = students_t(len(values) - 1) * np.std(values, ddof=1) / np.sqrt(len(values))
    return f"{np.mean(values):.1f} ± {half:.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=16)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=["sort", "from_first"], metavar="TASK")
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    start_ray()
    runs = {task: {plan: [], asha: []} for task in args.tasks}
    for seed in range(FIRST_SEED, FIRST_SEED + args.seeds):
        for task, methods in runs.items():
            with tempfile.TemporaryDirectory() as root:
                torch.manual_seed(seed)
                torch.save(warm_start(TASKS[task]).state_dict(), f"{root}/first.pt")
                for method, own in list(methods.items())[:: (-1) ** seed]:
                    own.append(sweep(method.__name__, task, root, *method(seed, own)))
                    print(f"{task}, seed {seed}, {method.__name__}: {np.round(own[-1], 2).tolist()}", flush=True)
    rows = []
    for task, methods in runs.items():
        ours, theirs = map(np.array, methods.values())
        named = {"plan_sweep": ours, "ASHA with our aids": theirs, "plan_sweep less ASHA": ours - theirs}
        rows += [[task, name, *map(with_interval, own.T)] for name, own in named.items()]
    table(rows, ["task", "method", "winner's pass@4, %", "trainings", "trials", "CPU s"])


if __name__ == "__main__":
    main()
