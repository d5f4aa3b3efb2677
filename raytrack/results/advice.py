"""Which hyperparameters mattered, and which of their values to try next."""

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
    next: dict[str, str]  # For those.


def advise(board: Leaderboard, seeds: Sequence[str]) -> Advice:
    scored, sign = [entry for entry in board.trials if entry.curve and not entry.fork_of], sign_of(board.mode)
    names = [name for name in board.varied if name not in seeds]
    values = {name: [one.config.get(name) for one in scored] for name in names}
    standing = importance.standings([sorted((p.shown_step, sign * p.score) for p in one.curve) for one in scored])
    effects = importance.effects(values, standing)
    to_try = {one.name: try_next(values[one.name], standing) for one in effects if one.mattered}
    return Advice(scored, standing, effects, list(dict.fromkeys([*to_try, *names])), to_try)


def as_numbers(values: Sequence[Any]) -> list[float] | None:
    numbers = [None if isinstance(value, bool) else as_score(value) for value in values]
    finite = [number for number in numbers if number is not None and math.isfinite(number)]
    return finite if finite and len(finite) == len(values) else None


def is_logarithmic(numbers: Sequence[float]) -> bool:
    return min(numbers) > 0 and max(numbers) >= max(30 * min(numbers), 4 * median(numbers))


def try_next(values: Sequence[Any], standing: np.ndarray) -> str:
    """The middle 80% of the best quarter's values, or the category whose trials stood best."""
    if (numbers := as_numbers(values)) is None:
        kinds = defaultdict(list)
        for value, own in zip(values, standing, strict=True):
            kinds[str(value)].append(own)
        return max(kinds, key=lambda kind: fmean(kinds[kind]))
    best = sorted(numbers[at] for at in np.argsort(-standing, kind="stable")[: max(2, len(numbers) // 4)])
    low, high, tried = best[len(best) // 10], best[-1 - len(best) // 10], sorted(set(numbers))
    near = len(tried) // 20  # Random values never fall on the very edge.
    if low <= tried[near] and high < tried[-1 - near]:
        return f"{high:.3g} or less, and below {tried[0]:.3g}, the least that was tried"
    if high >= tried[-1 - near] and low > tried[near]:
        return f"{low:.3g} or more, and above {tried[-1]:.3g}, the most that was tried"
    if low == high:
        return f"around {low:.3g}, between {tried[tried.index(low) - 1]:.3g} and {tried[tried.index(low) + 1]:.3g}"
    return f"{low:.3g} to {high:.3g}"
