"""The drop-in."""

from collections.abc import Callable, Iterable
from typing import Any

from ray.tune import Callback, Tuner
from ray.tune.experiment import Trial

from raytrack._ray import workers
from raytrack._ray.link import callbacks_of, require_link
from raytrack.metrics.checks import whole_number
from raytrack.tune.evaluators import Evaluator, as_evaluators
from raytrack.tune.sweep import Sweep


class TrackingCallback(Callback):
    """Takes over Ray's checkpoint bookkeeping, so that trials restore after any crash.

    It reads the limit and the score from the sweep's own ``CheckpointConfig`` or ``tune.run`` arguments.

    Args:
        keep_overall: Keep the best this many checkpoints of the whole sweep, and each unfinished trial's
            resume point. It replaces ``num_to_keep``.
        evaluators: Functions, or ``Evaluator`` objects, that score each checkpoint while training goes on.
    """

    _sweep: Sweep

    def __init__(
        self, keep_overall: int | None = None, evaluators: Iterable[Evaluator | Callable[..., Any]] = ()
    ) -> None:
        self._keep_overall = None if keep_overall is None else whole_number("keep_overall", keep_overall)
        self._evaluators = as_evaluators(evaluators if isinstance(evaluators, Iterable) else [evaluators])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_sweep"}

    def setup(self, **info: Any) -> None:
        link = require_link()
        if link.sweep is not None:
            raise ValueError("a sweep takes one TrackingCallback, and this one has two")
        self._sweep = Sweep(link, self._keep_overall, self._evaluators)

    def on_trial_start(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self._sweep.start(trial)

    def on_trial_result(self, iteration: int, trials: list[Trial], trial: Trial, result: Any, **info: Any) -> None:
        self._sweep.result(trial, result)

    def on_trial_save(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self._sweep.saved(trial)

    def on_trial_complete(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self._sweep.completed(trial)

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        workers.release_placement_group(trial.trial_id)

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        self._sweep.step()

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        self._sweep.finish()


def restore(path: str, trainable: Any, *, callback: TrackingCallback | None = None, **options: Any) -> Tuner:
    """``Tuner.restore`` for an experiment that was begun without ``TrackingCallback``, which is added.

    ``callback`` replaces the one that the experiment has, if any. ``options`` go to ``Tuner.restore``.
    """
    tuner = Tuner.restore(str(path), trainable, **options)
    callbacks = callbacks_of(tuner)
    own = next((one for one in callbacks if isinstance(one, TrackingCallback)), None)
    callbacks[:] = [callback or own or TrackingCallback(), *(one for one in callbacks if one is not own)]
    return tuner
