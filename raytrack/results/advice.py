"""Which hyperparameters mattered, and which of their values to try next. The report shows this."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any

import numpy as np

from raytrack.metrics.checks import sign_of
from raytrack.metrics.lookup import as_score
from raytrack.policy import importance
from raytrack.results.leaderboard import BoardEntry, Leaderboard


@dataclass
class Advice:
    scored: list[BoardEntry]  # Without forks, whose scores are partly their parents'.
    standing: np.ndarray
    effects: list[importance.Effect]
    parameters: list[str]  # Those that mattered come first.
    next: dict[str, str]  # What to try next, for each that mattered.


def advise(board: Leaderboard, seeds: Sequence[str]) -> Advice:
    """Weigh each hyperparameter that varied, apart from the keys in ``seeds``."""
    scored = [entry for entry in board.trials if entry.curve and not entry.fork_of]
    names = [name for name in board.varied if name not in seeds]
    values = {}
    for name in names:
        values[name] = [entry.config.get(name) for entry in scored]

    sign = sign_of(board.mode)
    curves = []
    for entry in scored:
        curves.append(sorted((point.shown_step, sign * point.score) for point in entry.curve))
    standing = importance.standings(curves)

    effects = importance.effects(values, standing)
    to_try = {effect.name: try_next(values[effect.name], standing) for effect in effects if effect.mattered}
    parameters = list(dict.fromkeys([*to_try, *names]))
    return Advice(scored, standing, effects, parameters, to_try)


def as_numbers(values: Sequence[Any]) -> list[float] | None:
    """Convert the values to floats. ``None`` unless there are some, and all are finite numbers."""
    numbers = []
    for value in values:
        number = as_score(value)
        if isinstance(value, bool) or number is None or not math.isfinite(number):
            return None
        numbers.append(number)
    return numbers or None


def is_logarithmic(numbers: Sequence[float]) -> bool:
    return min(numbers) > 0 and max(numbers) >= max(30 * min(numbers), 4 * median(numbers))


def try_next(values: Sequence[Any], standing: np.ndarray) -> str:
    """Say which values of one hyperparameter did best. Each trial has a value and a standing."""
    numbers = as_numbers(values)
    if numbers is None:
        return _best_category(values, standing)
    return _best_range(numbers, standing)


def _best_category(values: Sequence[Any], standing: np.ndarray) -> str:
    standings_by_category = defaultdict(list)
    for value, trial_standing in zip(values, standing, strict=True):
        standings_by_category[str(value)].append(trial_standing)
    return max(standings_by_category, key=lambda category: fmean(standings_by_category[category]))


def _best_range(numbers: list[float], standing: np.ndarray) -> str:
    """Describe the middle 80% of the values of the best quarter of the trials."""
    best_first = np.argsort(-standing, kind="stable")
    quarter = max(2, len(numbers) // 4)
    best = sorted(numbers[index] for index in best_first[:quarter])
    trimmed = len(best) // 10
    low = best[trimmed]
    high = best[-1 - trimmed]

    tried = sorted(set(numbers))
    margin = len(tried) // 20  # Random values never fall on the very edge.
    reaches_bottom = low <= tried[margin]
    reaches_top = high >= tried[-1 - margin]
    if reaches_bottom and not reaches_top:
        return f"{high:.3g} or less, and below {tried[0]:.3g}, the least that was tried"
    if reaches_top and not reaches_bottom:
        return f"{low:.3g} or more, and above {tried[-1]:.3g}, the most that was tried"
    if low == high:
        index = tried.index(low)
        return f"around {low:.3g}, between {tried[index - 1]:.3g} and {tried[index + 1]:.3g}"
    return f"{low:.3g} to {high:.3g}"
