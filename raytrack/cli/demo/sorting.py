"""Sweep the GRPO loop over learning rates, for ``raytrack demo``."""

import logging
import os
import sys
from collections.abc import Callable
from typing import Any

import ray
import torch
from pyarrow.fs import FileSystem
from ray import tune
from ray.train import ScalingConfig

import raytrack
from raytrack.cli.demo import grpo
from raytrack.results.experiment import open_sweep
from raytrack.results.stored_sweep import StoredSweep
from raytrack.store import snapshots
from raytrack.store.folder import Folder

METRIC = "val/pass_k"
LEARNING_RATES = [3e-5, 1e-4, 2e-4, 3e-4, 5e-4, 7e-4, 1e-3, 2e-3, 3e-3, 1e-2]
LEARNING_RATES_UNDER_DDP = [3e-4, 1e-3, 1e-2]  # Each start of a worker group costs more than its training here.


class Progress(tune.Callback):
    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say

    def on_trial_result(self, iteration: int, trials: list[Any], trial: Any, result: Any, **info: Any) -> None:
        if "val" in result:
            score = result["val"]["pass_k"]
            self._say(
                f"{trial.trial_id}  lr {trial.config['lr']:<6g} step {result['training_iteration']:>3}  "
                f"pass@{grpo.K} {score:.3f} {'#' * round(30 * score)}"
            )


def run(storage_path: str, name: str, workers: int, steps: int, say: Callable[[str], None]) -> tuple[StoredSweep, Any]:
    """Return the sweep and the winner among its finalists. An experiment of this name is resumed."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_AIR_NEW_OUTPUT", "0")  # The new output prints its banners even with verbose=0.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    ray.init(address="local", include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False)
    gpus = torch.cuda.device_count()
    resources = {"CPU": 1, "GPU": 0.25 if gpus else 0}
    if workers:
        if 0 < gpus < workers:
            raise ValueError(f"NCCL needs a GPU for each of the {workers} workers, and there are {gpus}")
        each = {"CPU": min(1, int(100 * ray.cluster_resources()["CPU"] / workers) / 100), "GPU": int(gpus > 0)}
        scaling = ScalingConfig(num_workers=workers, use_gpu=gpus > 0, resources_per_worker=each)
        trainable = raytrack.as_trainable(grpo.train, scaling)
        rates = LEARNING_RATES_UNDER_DDP
        scheduler = raytrack.PassKScheduler(METRIC, patience=4)
    else:
        trainable = tune.with_resources(grpo.train, resources)
        rates = LEARNING_RATES
        scheduler = raytrack.PassKHalvingScheduler(METRIC, max_t=steps, grace_period=min(steps, 60), reduction_factor=2)
    filesystem, path = FileSystem.from_uri(storage_path)
    analysis = tune.run(
        trainable,
        name=name,
        storage_path=storage_path,
        config={"lr": tune.grid_search(rates), "steps": steps},
        metric=METRIC,
        mode="max",
        scheduler=scheduler,
        checkpoint_config=tune.CheckpointConfig(num_to_keep=2, checkpoint_score_attribute=METRIC),
        callbacks=[raytrack.TrackingCallback(), Progress(say)],
        reuse_actors=True,
        resume=bool(snapshots.sessions(Folder(filesystem, path) / name)),
        verbose=0,
    )
    if not open_sweep(analysis).finished:
        raise KeyboardInterrupt
    say("Validating the best checkpoints again, on fresh rollouts.")
    winner = raytrack.revalidate(
        analysis, grpo.fresh_rollouts, METRIC, resources=resources, prompt_ids=grpo.VALIDATION_IDS
    )
    return open_sweep(analysis), winner
