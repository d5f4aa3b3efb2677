"""Crash-safe checkpoints, pass@k stopping and timing for Ray Tune sweeps.

The names in ``__all__`` are the public API. Each is imported on first use, so ``import raytrack`` loads
neither Ray, torch nor W&B.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from raytrack._moved import Finder

if TYPE_CHECKING:
    from raytrack import integrations, reduce, session
    from raytrack.command.process.trainable import as_command
    from raytrack.integrations.wandb.callback import WandbCallback
    from raytrack.metrics.lookup import unflattened_lookup
    from raytrack.passk.estimators import pass_all_k, pass_at_k
    from raytrack.passk.scoring import score_rollouts
    from raytrack.rehearsal.rehearse import rehearse
    from raytrack.results.checkpoint import TrackedCheckpoint
    from raytrack.results.comparison import compare
    from raytrack.results.experiment import Experiment, load
    from raytrack.store.snapshots import recover
    from raytrack.timing.estimator import RuntimeEstimator, evaluation_period
    from raytrack.timing.timer import Timer
    from raytrack.timing.timings import Timings
    from raytrack.tune.callback import TrackingCallback, fit_or_resume, restore
    from raytrack.tune.evaluators import Evaluator
    from raytrack.tune.finalists import revalidate
    from raytrack.tune.schedulers.halving import PassKHalvingScheduler
    from raytrack.tune.schedulers.passk import PassKScheduler
    from raytrack.tune.schedulers.planning import plan_sweep
    from raytrack.tune.train.trainable import as_trainable

_HOMES = {
    "Evaluator": "tune.evaluators",
    "Experiment": "results.experiment",
    "PassKHalvingScheduler": "tune.schedulers.halving",
    "PassKScheduler": "tune.schedulers.passk",
    "RuntimeEstimator": "timing.estimator",
    "Timer": "timing.timer",
    "Timings": "timing.timings",
    "TrackedCheckpoint": "results.checkpoint",
    "TrackingCallback": "tune.callback",
    "WandbCallback": "integrations.wandb.callback",
    "as_command": "command.process.trainable",
    "as_trainable": "tune.train.trainable",
    "compare": "results.comparison",
    "evaluation_period": "timing.estimator",
    "fit_or_resume": "tune.callback",
    "load": "results.experiment",
    "pass_all_k": "passk.estimators",
    "pass_at_k": "passk.estimators",
    "plan_sweep": "tune.schedulers.planning",
    "recover": "store.snapshots",
    "rehearse": "rehearsal.rehearse",
    "restore": "tune.callback",
    "revalidate": "tune.finalists",
    "score_rollouts": "passk.scoring",
    "unflattened_lookup": "metrics.lookup",
}

__all__ = [
    "Evaluator",
    "Experiment",
    "PassKHalvingScheduler",
    "PassKScheduler",
    "RuntimeEstimator",
    "Timer",
    "Timings",
    "TrackedCheckpoint",
    "TrackingCallback",
    "WandbCallback",
    "as_command",
    "as_trainable",
    "compare",
    "evaluation_period",
    "fit_or_resume",
    "integrations",
    "load",
    "pass_all_k",
    "pass_at_k",
    "plan_sweep",
    "recover",
    "reduce",
    "rehearse",
    "restore",
    "revalidate",
    "score_rollouts",
    "session",
    "unflattened_lookup",
]

sys.meta_path.append(Finder())


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"raytrack.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"raytrack.{name}")
    raise AttributeError(f"module 'raytrack' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
