"""The demo's GRPO through real Tune: 16 learning rates, under stock Ray's ASHA and under raytrack.

Both use a grace period of 30 steps of 300 and a reduction factor of 3, validate every 30 steps, and reuse actors.
ASHA's winner is its best validation; raytrack's comes from ``revalidate``, whose cost is counted. Both winners are
then scored on 256 fresh rollouts a prompt. CPU time is the whole machine's, so keep it otherwise idle.
"""

import os
import tempfile
import time

import numpy as np
from ray import tune
from ray.tune.schedulers import ASHAScheduler

import raytrack
from benchmarks.common import busy_seconds, start_ray, table
from raytrack.demo import grpo

METRIC = "val/pass_k"


def sweep(tracked, seed):
    rates = 10 ** np.random.default_rng(seed).uniform(-4.5, -2, 16)
    rungs = {"max_t": grpo.STEPS, "grace_period": 30, "reduction_factor": 3}
    # Stock Ray needs this to accept reports between validations.
    os.environ["TUNE_DISABLE_STRICT_METRIC_CHECKING"] = str(int(not tracked))
    with tempfile.TemporaryDirectory() as root:
        cpu, wall = busy_seconds(), time.perf_counter()
        analysis = tune.run(
            grpo.train,
            config={"lr": tune.grid_search(rates.tolist()), "seed": seed},
            metric=METRIC,
            mode="max",
            scheduler=raytrack.PassKHalvingScheduler(**rungs) if tracked else ASHAScheduler(**rungs),
            checkpoint_config=tune.CheckpointConfig(checkpoint_score_attribute=METRIC),
            callbacks=[raytrack.TrackingCallback()] * tracked,
            storage_path=root,
            reuse_actors=True,
            verbose=0,
        )
        experiment = raytrack.load(analysis)
        winner = raytrack.revalidate(experiment, grpo.fresh_rollouts).checkpoint if tracked else experiment.best(METRIC)
        cpu, wall = busy_seconds() - cpu, time.perf_counter() - wall
        fresh = raytrack.score_rollouts(grpo.fresh_rollouts(winner, 256), k=grpo.K)["pass_k"]
        return [len(experiment.history()), cpu, wall, fresh]


def main():
    start_ray()
    names, seeds = {False: "ASHA", True: "raytrack"}, range(3)
    runs = {(tracked, seed): sweep(tracked, seed) for seed in seeds for tracked in names}
    runs |= {(tracked, "mean"): np.mean([runs[tracked, seed] for seed in seeds], axis=0) for tracked in names}
    rows = [
        [seed, names[tracked], f"{steps:.0f}", f"{cpu:.0f} s", f"{wall:.0f} s", f"{fresh:.3f}"]
        for (tracked, seed), (steps, cpu, wall, fresh) in runs.items()
    ]
    table(rows, ["seed", "method", "steps trained", "CPU time", "wall time", "winner's pass@8, fresh"])


if __name__ == "__main__":
    main()
