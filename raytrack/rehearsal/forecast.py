"""What the whole sweep is likely to cost, at the pace of its rehearsal."""

import math
from itertools import pairwise
from typing import Any

from ray.tune.search.variant_generator import parse_spec_vars
from rich.filesize import decimal

from raytrack._ray.search import base_of, max_t_of
from raytrack.engine.rows import Row
from raytrack.metrics.lookup import score
from raytrack.rehearsal.director import Record
from raytrack.scheduling.judge import Judge
from raytrack.scheduling.ladder import NO_END, quota


def forecast(record: Record, run_config: Any, tune_config: Any, space: Any, keep_overall: int | None) -> dict[str, str]:
    if (step := record.step_seconds) is None:
        return {}
    scheduler = base_of(tune_config.scheduler)
    shape = scheduler.shape() if isinstance(scheduler, Judge) else max_t_of(scheduler)
    if shape.get("max_t") == NO_END:  # Its trials end by themselves, so it has no length to cut into rungs.
        shape = {}
    elif "validation_rungs" in shape:  # The steps at which those fall are not known.
        shape = shape | {"rungs": []}
    grid = (
        1 if tune_config.search_alg else math.prod(len(grid.categories) for _, grid in parse_spec_vars(space or {})[2])
    )
    trials = max(1, tune_config.num_samples) * grid
    steps = _steps(record.takes[0].rows, shape, run_config.stop)
    hours = _trainings(trials, shape) * (steps or 1000) * step * (record.gpus or 1) / 3600
    unit = "GPU hours" if record.gpus else "hours of a trial's resources"
    length = f"up to {steps:,.0f} steps" if steps else "each 1,000 steps"
    figures = {"The sweep": f"about {rounded(hours)} {unit}, for {trials:,} trials and {length}"}
    if record.checkpoint is not None:
        keep, size = run_config.checkpoint_config.num_to_keep, record.size
        most = keep_overall + trials if keep_overall else keep and (keep + 1) * trials
        unlimited = f"{decimal(trials * size)} each time that all trials save, as no limit is set"
        figures["Its storage"] = f"up to {decimal(most * size)}" if most else unlimited
    return figures


def rounded(number: float) -> str:
    """To three digits, with no exponent."""
    return f"{float(f'{number:.3g}'):,f}".rstrip("0").rstrip(".")


def _steps(rows: list[Row], shape: Row, stop: Any) -> float | None:
    """How many reports a whole trial makes, where a limit on its steps or its time says."""
    criteria = stop if isinstance(stop, dict) else {}
    limits = {name: limit for name, limit in criteria.items() if name.endswith(("iteration", "step", "steps", "_s"))}
    limits |= {shape["time_attr"]: shape["max_t"]} if "max_t" in shape else {}
    gains = {name: (score(name, rows[-1]) or 0) - (score(name, rows[0]) or 0) for name in limits}
    return min((limits[name] * (len(rows) - 1) / gain for name, gain in gains.items() if gain > 0), default=None)


def _trainings(trials: int, shape: Row) -> float:
    """Halving's rungs are counted. Any other stop is not."""
    whole, trainings = shape.get("max_t", 1), 0.0
    for start, end in pairwise([0, *shape.get("rungs", ()), whole]):
        trainings, trials = trainings + trials * (end - start) / whole, quota(trials, shape.get("reduction_factor", 1))
    return trainings
