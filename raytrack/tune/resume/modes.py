"""Settle which end of the checkpoints' score is the best, before any checkpoint is deleted by it."""

import copy

from raytrack._log import logger
from raytrack._ray import search
from raytrack.engine.events import SessionBegan
from raytrack.store.settings import objectives_in
from raytrack.tune import wrappers
from raytrack.tune.run import TuneRun


def settle_score_order(run: TuneRun, previous: SessionBegan | None) -> None:
    """Make ``checkpoint_score_order`` agree with the sweep's mode, or refuse the sweep.

    Ray fills in "max" where no order is given, so that yields to a mode of "min". Only the user writes "min".
    """
    config = run.controller.checkpoint_config
    metric = config.checkpoint_score_attribute
    order = config.checkpoint_score_order
    if metric is None:
        return
    modes = _modes_for(run, metric)
    if modes <= {order}:
        return
    if "max" in modes:
        if previous is None or len(objectives_in(previous).modes(metric)) < 2:
            raise ValueError(
                f"checkpoint_score_order={order!r} and the mode of the sweep, its scheduler or its searcher disagree "
                f"on {metric!r}, so its best checkpoints would be deleted. Give them all the same. Nothing was changed."
            )
        logger.warning(f"This sweep began with both modes for {metric!r}. It goes on under 'min', as it began.")
    else:
        logger.warning(
            f"checkpoint_score_order and mode disagree on {metric!r}. The lowest are kept, as mode='min' says, since "
            "'max' is Ray's default order. Give checkpoint_score_order='min' too."
        )
    config = copy.copy(config)
    config.checkpoint_score_order = "min"
    run.controller.set_checkpoint_config(config)


def _modes_for(run: TuneRun, metric: str) -> set[str]:
    """Collect the modes that the sweep, its scheduler and its searcher have for a metric."""
    objectives = run.objectives
    named = [objectives.sweep, objectives.scheduler]
    for owner in (run.scheduler, wrappers.innermost(run.search.inner)):
        mode = search.mode_of(owner)
        if isinstance(mode, str):
            named += [(name, mode) for name in wrappers.metrics_of(owner)]
    if all(name is None for name, _ in named):
        named = [(metric, objectives.sweep[1])]  # A mode without a metric can only be meant for this one.
    return {mode for name, mode in named if name == metric and mode}
