"""What the whole sweep is likely to cost, at the pace of its rehearsal."""

import math
from itertools import pairwise
from typing import Any

from ray.tune.search.variant_generator import parse_spec_vars
from rich.filesize import decimal

from raytrack._ray.search import base_of, max_t_of
from raytrack._ray.tuners import TunerParts
from raytrack.engine.rows import Row
from raytrack.metrics.lookup import score
from raytrack.rehearsal.director import Record
from raytrack.results.time_left import reported_estimate
from raytrack.scheduling.judge import Judge
from raytrack.scheduling.ladder import NO_END, quota


def forecast(record: Record, sweep: TunerParts, keep_overall: int | None) -> dict[str, str]:
    """Return the figures for the sweep's time and storage, by name. There are none without a step's time."""
    step_seconds = record.step_seconds
    if step_seconds is None:
        return {}
    shape = _shape(base_of(sweep.tune_config.scheduler))
    trials = _trial_count(sweep)
    steps = _steps(record.takes[0].rows, shape, sweep.run_config.stop)
    own_seconds = _own_length(record.first_rows, step_seconds)
    if own_seconds and not (steps and steps * step_seconds < own_seconds):
        trial_seconds = own_seconds
        length = f"the trainer's own length, of about {rounded(own_seconds)} s"
    elif steps:
        trial_seconds = steps * step_seconds
        length = f"up to {steps:,.0f} steps"
    else:
        trial_seconds = 1000 * step_seconds
        length = "each 1,000 steps"
    hours = _trainings(trials, shape) * trial_seconds * (record.gpus or 1) / 3600
    unit = "hours of a trial's resources"
    if record.gpus:
        unit = "GPU hours"
    figures = {"The sweep": f"about {rounded(hours)} {unit}, for {trials:,} trials and {length}"}
    if record.checkpoint is not None:
        keep = sweep.run_config.checkpoint_config.num_to_keep
        figures["Its storage"] = _storage(record.size, trials, keep, keep_overall)
    return figures


def _shape(scheduler: Any) -> Row:
    """Return what is known of the scheduler's ``max_t`` and rungs."""
    shape = max_t_of(scheduler)
    if isinstance(scheduler, Judge):
        shape = scheduler.shape()
    if shape.get("max_t") == NO_END:  # Its trials end by themselves, so it has no length to cut into rungs.
        return {}
    if "validation_rungs" in shape:  # The steps at which those fall are not known.
        return shape | {"rungs": []}
    return shape


def _own_length(rows: list[Row], step_seconds: float) -> float | None:
    """Estimate the seconds of a whole trial from the time left that a trainer or a ``Timer`` reports."""
    for done in range(len(rows), 0, -1):
        left = reported_estimate(rows[done - 1])
        if left is not None:
            return done * step_seconds + left
    return None


def _trial_count(sweep: TunerParts) -> int:
    samples: int = max(1, sweep.tune_config.num_samples)
    if sweep.tune_config.search_alg:
        return samples
    _, _, grids = parse_spec_vars(sweep.param_space or {})
    return samples * math.prod(len(grid.categories) for _, grid in grids)


def _storage(size: int, trials: int, keep: int | None, keep_overall: int | None) -> str:
    """Say how much the checkpoints can take up. Each trial has one to resume from, besides those that are kept."""
    if keep_overall:
        return f"up to {decimal((keep_overall + trials) * size)}"
    if keep:
        return f"up to {decimal((keep + 1) * trials * size)}"
    return f"{decimal(trials * size)} each time that all trials save, as no limit is set"


def rounded(number: float) -> str:
    """Write a number to three digits, with no exponent."""
    return f"{float(f'{number:.3g}'):,f}".rstrip("0").rstrip(".")


def _steps(rows: list[Row], shape: Row, stop: Any) -> float | None:
    """Estimate how many reports a whole trial makes, where a limit on its steps or its time says."""
    limits = {}
    if isinstance(stop, dict):
        limits = {name: limit for name, limit in stop.items() if name.endswith(("iteration", "step", "steps", "_s"))}
    if "max_t" in shape:
        limits[shape["time_attr"]] = shape["max_t"]
    estimates: list[float] = []
    for name, limit in limits.items():
        gain = (score(name, rows[-1]) or 0) - (score(name, rows[0]) or 0)
        if gain > 0:
            estimates.append(limit * (len(rows) - 1) / gain)
    return min(estimates, default=None)


def _trainings(trials: int, shape: Row) -> float:
    """Count the sweep's work in whole trainings. Halving's rungs are allowed for, and no other stop."""
    whole = shape.get("max_t", 1)
    trainings = 0.0
    for start, end in pairwise([0, *shape.get("rungs", ()), whole]):
        trainings = trainings + trials * (end - start) / whole
        trials = quota(trials, shape.get("reduction_factor", 1))
    return trainings
