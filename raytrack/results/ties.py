"""The two ways to tell whether scores differ: by their prompts' outcomes, or else by the leader's interval.

The leaderboard marks ties with them, and the report's answer compares the winner with the runner-up.
"""

from dataclasses import dataclass

import pyarrow as pa

from raytrack.engine.rows import step_of
from raytrack.results.comparison import Comparison, paired
from raytrack.results.curves import Point
from raytrack.results.winner import Standing
from raytrack.store import outcomes


@dataclass
class PromptOutcomes:
    """How each prompt fared in one validation, and the k to score that at."""

    table: pa.Table
    k: int


def validation_of(standing: Standing, metric: str) -> PromptOutcomes | None:
    """Read the outcomes behind a score. There are none unless the score is a pass@k over all their prompts."""
    trial = standing.trial
    group = outcomes.group_of(metric, trial.state.counted)
    if group == metric or standing.point is None:
        return None
    step = standing.point.step
    k_column = f"{group}/k".lstrip("/")
    if standing.saved:
        table = trial.outcomes(group, step, standing.saved.name)
        reported_k = standing.checkpoint.score(k_column)
    else:
        table = trial.outcomes(group, step)
        rows = (row for row in trial.history([k_column]).to_pylist() if step_of(row) == step)
        reported_k = next((row.get(k_column) for row in rows), None)
    k = outcomes.k_in(metric) or reported_k
    if not len(table) or not k:
        return None
    return PromptOutcomes(table, int(k))


def paired_or_none(a: PromptOutcomes | None, b: PromptOutcomes | None) -> Comparison | None:
    """Compare two validations at the smaller k. ``None`` if one is missing, or they have no prompt in common."""
    if a is None or b is None:
        return None
    try:
        return paired(a.table, b.table, min(a.k, b.k))
    except ValueError:
        return None


def is_inside_interval(leader: Point | None, other: Point | None) -> bool:
    """Tell whether a score is inside the leader's interval. Without an interval, it must equal the leader's."""
    if leader is None or other is None:
        return False
    if leader.low is None or leader.high is None:
        return other.score == leader.score
    return leader.low <= other.score <= leader.high
