"""The two ways to tell whether scores differ: by their prompts' outcomes, or else by their intervals.

The leaderboard marks ties with them, and the report's answer compares the winner with the runner-up.
"""

import math
from dataclasses import dataclass

import pyarrow as pa

from raytrack.engine.rows import Row, step_of
from raytrack.metrics.lookup import score
from raytrack.passk.gain import Counts
from raytrack.passk.intervals import Z95
from raytrack.passk.paired import z_for
from raytrack.results.comparison import Comparison, counts_of, paired
from raytrack.results.curves import Point
from raytrack.results.winner import Standing
from raytrack.store import outcomes


@dataclass
class PromptOutcomes:
    """How each prompt fared in one validation, and the k to score that at."""

    table: pa.Table
    k: int

    @property
    def counts(self) -> Counts:
        return counts_of(self.table)


def validation_of(standing: Standing, metric: str) -> PromptOutcomes | None:
    """Read the outcomes behind a score. There are none unless the score is a pass@k over all their prompts."""
    group = outcomes.group_of(metric, standing.trial.state.counted)
    if group == metric or standing.point is None:
        return None
    table = outcomes_of(standing, group)
    k_column = f"{group}/k".lstrip("/")
    k = outcomes.k_in(metric) or score(k_column, row_of(standing, [k_column]))
    if not len(table) or not k:
        return None
    return PromptOutcomes(table, int(k))


def outcomes_of(standing: Standing, group: str) -> pa.Table:
    """Read the outcomes that were kept under ``group`` with a trial's score."""
    assert standing.point is not None
    if standing.saved:
        return standing.trial.outcomes(group, standing.point.step, standing.saved.name)
    return standing.trial.outcomes(group, standing.point.step)


def row_of(standing: Standing, columns: list[str]) -> Row:
    """Read what was reported with a trial's score. It has at least those of ``columns`` that were."""
    assert standing.point is not None
    if standing.saved:
        return standing.saved.metrics
    for row in standing.trial.history(columns).to_pylist():
        if step_of(row) == standing.point.step:
            return dict(row)
    return {}


def paired_or_none(a: PromptOutcomes | None, b: PromptOutcomes | None, choices: int) -> Comparison | None:
    """Compare two validations at the smaller k. ``None`` if one is missing, or they have no prompt in common."""
    if a is None or b is None:
        return None
    try:
        return paired(a.table, b.table, min(a.k, b.k), choices)
    except ValueError:
        return None


def tied_by_intervals(leader: Point, other: Point, choices: int) -> bool:
    """Tell whether two scores are too close for their intervals to part them. Without any, they must be equal."""
    gap = abs(leader.score - other.score)
    leaders_arm = _arm_towards(leader, other)
    if leaders_arm is None:
        return gap == 0
    others_arm = _arm_towards(other, leader)
    if others_arm is None:
        others_arm = leaders_arm
    return gap <= z_for(choices) / Z95 * math.hypot(leaders_arm, others_arm)


def _arm_towards(point: Point, other: Point) -> float | None:
    """Measure how far a point's interval reaches in the direction of the other."""
    if point.low is None or point.high is None:
        return None
    if other.score < point.score:
        return point.score - point.low
    return point.high - point.score
