"""Real GRPO sweeps of the demo's task through Tune, on the same budget: plan_sweep, ASHA with equal aids, and PBT.

All three run one loop, reuse actors, validate by raytrack's plan, and end with six finalists. Each winner is then
scored by its exact pass@4 on the validation prompts. CPU time is the whole machine's, so keep it otherwise idle.
"""

import argparse
import copy
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from ray import tune
from ray.tune.schedulers import ASHAScheduler, PopulationBasedTraining

import raytrack
from benchmarks import grpo_tables
from benchmarks.common import busy_seconds, start_ray, table
from raytrack import session
from raytrack.demo import grpo
from raytrack.demo.model import Policy, draw_prompts
from raytrack.passk.paired import students_t
from raytrack.policy.ladder import rungs_of
from raytrack.policy.plan import late_schedule

BUDGET, STEPS, K, METRIC, TASK = 8, 150, 4, "val/pass_k", grpo_tables.TASKS["sort"]
SPACE = {
    "lr": tune.loguniform(1e-5, 1e-2),
    "kl": tune.loguniform(1e-3, 0.3),
    "entropy": tune.loguniform(1e-3, 0.3),
    "cosine": tune.choice([0, 1]),
}
FIXED = {"warmup": 0, "divide_by_std": 1, "temperature": 1.0}
METHODS = ["raytrack", "ASHA", "PBT"]
FIRST_SEED = 100  # The plan was tuned on seeds below this.


def train(config):
    first = Policy()
    first.load_state_dict(torch.load(config["first"]))
    policy = copy.deepcopy(first)
    state = {"policy": policy, "optimizer": torch.optim.Adam(policy.parameters(), fused=True)}
    saved = grpo.read(checkpoint) if (checkpoint := session.get_checkpoint()) else {"step": 0}
    for name in state.keys() & saved.keys():
        state[name].load_state_dict(saved[name])
    for step in range(saved["step"] + 1, STEPS + 1):
        prompts = draw_prompts(grpo.PROMPTS, torch.Generator().manual_seed(step))
        passes = grpo_tables.update(policy, first, state["optimizer"], config | FIXED, TASK, prompts, step / STEPS)
        metrics = {"train": {"pass@1": passes.mean() / grpo.GROUP}}
        if step not in config["validate_at"]:
            session.report(metrics, wait=False)
            continue
        metrics["val"] = raytrack.score_rollouts(grpo.attempt(policy, grpo.VALIDATION_PROMPTS, 2 * K), k=K)
        with tempfile.TemporaryDirectory() as folder:
            torch.save({name: one.state_dict() for name, one in state.items()} | {"step": step}, f"{folder}/state.pt")
            session.report(metrics, folder)


def options_of(method, seed):
    """ASHA has the plan's rungs, and as many trials as its budget buys on average. PBT perturbs at every tenth."""
    if method == "raytrack":
        return {**raytrack.plan_sweep(BUDGET, STEPS, seed=seed)}, [STEPS // 10, 3 * STEPS // 10]
    ranked = {"metric": METRIC, "mode": "max", "time_attr": "training_iteration"}
    if method == "ASHA":
        scheduler = ASHAScheduler(**ranked, max_t=STEPS, grace_period=STEPS // 10, reduction_factor=3)
        return {"scheduler": scheduler, "num_samples": 24}, rungs_of(STEPS, STEPS // 10, 3)
    scheduler = PopulationBasedTraining(**ranked, perturbation_interval=STEPS // 10, hyperparam_mutations=SPACE)
    return {"scheduler": scheduler, "num_samples": BUDGET - 1}, range(STEPS // 10, STEPS, STEPS // 10)


def sweep(method, seed, root):
    options, rungs = options_of(method, seed)
    np.random.seed(seed)
    cpu, wall = busy_seconds(), time.perf_counter()
    analysis = tune.run(
        train,
        config={**SPACE, "first": f"{root}/first.pt", "validate_at": late_schedule(list(rungs), STEPS).at},
        checkpoint_config=tune.CheckpointConfig(checkpoint_score_attribute=METRIC),
        callbacks=[raytrack.TrackingCallback()],
        name=method,
        storage_path=root,
        reuse_actors=True,
        verbose=0,
        **options,
    )
    winner = raytrack.revalidate(analysis, grpo.fresh_rollouts).checkpoint
    cpu, wall = busy_seconds() - cpu, time.perf_counter() - wall
    policy, history = Policy(), raytrack.load(analysis).history(superseded=True)
    policy.load_state_dict(grpo.read(winner)["policy"])
    score = (1 - (1 - grpo_tables.chances(policy, TASK, grpo.VALIDATION_PROMPTS)) ** K).mean().item()
    trainings = len(history) / STEPS + (len(history[METRIC].drop_null()) + 36) / 9 / 20
    return [100 * score, trainings, cpu, 1000 * cpu / len(history), wall, len(history["pid"].unique())]


def with_interval(values):
    half = students_t(len(values) - 1) * np.std(values, ddof=1) / np.sqrt(len(values))
    return f"{np.mean(values):.1f} ± {half:.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=8)
    os.environ["OMP_NUM_THREADS"] = "1"
    start_ray()
    runs = {method: [] for method in METHODS}
    for seed in range(FIRST_SEED, FIRST_SEED + parser.parse_args().seeds):
        with tempfile.TemporaryDirectory() as root:
            torch.manual_seed(seed)
            torch.save(grpo_tables.warm_start(TASK).state_dict(), Path(root, "first.pt"))
            for method in np.roll(METHODS, seed).tolist():
                runs[method].append(sweep(method, seed, root))
                print(f"Seed {seed}, {method}: {np.round(runs[method][-1], 2).tolist()}", flush=True)
    measures = ["winner's pass@4, %", "trainings", "CPU s", "CPU ms a step", "wall s", "processes"]
    rows = [[method, *map(with_interval, np.transpose(runs[method]))] for method in METHODS]
    for peer in METHODS[1:]:
        rows.append([f"raytrack less {peer}", *map(with_interval, np.subtract(runs["raytrack"], runs[peer]).T)])
    table(rows, ["method", *measures])


if __name__ == "__main__":
    main()
