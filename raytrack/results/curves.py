"""A trial's scores, step by step. The leaderboard and the winner are worked out from these."""

from dataclasses import dataclass
from typing import Any

from raytrack.engine.rows import GLOBAL_STEP, Row, global_step_of, step_of
from raytrack.metrics.lookup import find, score, sibling
from raytrack.results.stored_trial import StoredTrial
from raytrack.store.table import is_number


@dataclass
class AtStep:
    step: Any  # Ray's training_iteration.
    global_step: int | None

    @property
    def shown_step(self) -> Any:
        if self.global_step is None:
            return self.step
        return self.global_step


@dataclass
class Point(AtStep):
    """One validation's score, with its 95% interval if it has one."""

    score: float
    low: float | None
    high: float | None
    rollouts: float | None = None  # How many it was scored on.


def curve_columns(metric: str) -> list[str]:
    """Name the columns that the leaderboard reads."""
    beside = [sibling(metric, leaf) for leaf in ("pass_k_low", "pass_k_high", "k", "rollouts", "prompts")]
    return [metric, f"{metric}_low", f"{metric}_high", f"{metric}_se", *beside, GLOBAL_STEP]


def point_of(row: Row, metric: str) -> Point | None:
    """Read the score of a report or of a checkpoint's metrics. ``None`` if it has no finite one."""
    value = score(metric, row)
    if value is None:
        return None
    stem = metric
    # The interval that score_rollouts gives is also that of pass@<k> for the largest k.
    if "pass@" in metric and metric == sibling(metric, f"pass@{find(sibling(metric, 'k'), row)}"):
        stem = sibling(metric, "pass_k")
    low = score(f"{stem}_low", row)
    high = score(f"{stem}_high", row)
    return Point(step_of(row), global_step_of(row), value, low, high, score(sibling(metric, "rollouts"), row))


def curve_of(trial: StoredTrial, metric: str) -> list[Point]:
    """List the scores of the reports that stand, oldest first. Those of a model that had diverged do not."""
    table = trial.history(curve_columns(metric))
    if metric in table.column_names and is_number(table[metric].type):
        rows = table.filter(table[metric].is_valid()).to_pylist()
    elif metric in table.column_names or any(part.lstrip("-").isdigit() for part in metric.split("/")):
        rows = trial.rows  # A column of mixed types has lost them, and an element of a list has no column.
    else:
        rows = []
    points = [point_of(row, metric) for row in rows]
    curve = [point for point in points if point is not None]
    spoilt_from = trial.state.spoilt_from
    if spoilt_from is None:
        return curve
    return [point for point in curve if point.step < spoilt_from]
