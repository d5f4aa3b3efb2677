"""Which hyperparameters mattered in a sweep whose trials ran for different lengths.

A trial's standing is the share of the others that it beat, each compared up to the last step that both reached. A curve
is fitted to the standings for one hyperparameter at a time, strongest first. One mattered if shuffled standings give so
strong an effect less than 5% of the time. An effect that needs two hyperparameters together is not seen.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raytrack.metrics.lookup import as_score

FEWEST_TRIALS = 8
_SHUFFLES = 999
_FALSE_ALARMS = 0.05
_TINY = 1e-12  # Keeps a divisor above zero.


@dataclass(frozen=True)
class Effect:
    """One hyperparameter's effect. ``share`` is of the variance in the standings, beyond what earlier ones explain."""

    name: str
    share: float
    mattered: bool


def standings(curves: Sequence[Sequence[tuple[float, float]]]) -> np.ndarray:
    """Return, for each curve of steps and scores, the share of the others that it beats. Higher scores are better.

    Two trials are compared by their best scores up to the last step that both reached. So a trial gains nothing by
    having run longer.
    """
    ends = np.array([curve[-1][0] for curve in curves])
    best = np.empty((len(curves), len(curves)))  # A row's best score up to a column's end, or NaN if it had none.
    for row, curve in enumerate(curves):
        steps, scores = np.array(curve).T
        best_so_far = np.r_[np.nan, np.maximum.accumulate(scores)]
        best[row] = best_so_far[np.searchsorted(steps, ends, "right")]
    compared = ~np.isnan(best + best.T) & ~np.eye(len(curves), dtype=bool)
    points = (best > best.T) + (best == best.T) / 2
    wins = np.where(compared, points, 0.0).sum(1)
    return np.where(compared.any(1), wins / np.maximum(compared.sum(1), 1), 0.5)


def effects(values: Mapping[str, Sequence[Any]], standing: np.ndarray) -> list[Effect]:
    """List the hyperparameters' effects, the largest first. ``values`` has each one's value in each trial."""
    if len(standing) < FEWEST_TRIALS:
        return []
    shapes = {}
    for name, column in values.items():
        shape = _shape(column)
        if shape is not None:
            shapes[name] = shape

    rng = np.random.default_rng(0)
    total = float(((standing - standing.mean()) ** 2).sum())
    known = np.ones((len(standing), 1)) / np.sqrt(len(standing))  # A basis of what is explained so far.
    mattered: list[Effect] = []
    while shapes:
        unexplained = standing - known @ (known.T @ standing)
        # The first row is the real one, and the others are shuffles.
        tried = np.array([unexplained, *(rng.permutation(unexplained) for _ in range(_SHUFFLES))])
        tried -= tried @ known @ known.T
        fits = [_fit(name, shape, known, tried) for name, shape in shapes.items()]
        shares = {fit.name: float(fit.beyond_chance * (unexplained @ unexplained) / (total + _TINY)) for fit in fits}

        strongest = max(fits, key=lambda fit: fit.unusual[0])
        if _could_be_chance(strongest, fits):
            largest_first = sorted(shares, key=lambda name: -shares[name])
            return mattered + [Effect(name, shares[name], mattered=False) for name in largest_first]
        mattered.append(Effect(strongest.name, shares[strongest.name], mattered=True))
        known = np.hstack([known, strongest.basis])
        del shapes[strongest.name]
    return mattered


@dataclass(frozen=True)
class _Fit:
    """How well one hyperparameter explains the real standings, and each shuffle of them."""

    name: str
    basis: np.ndarray
    unusual: np.ndarray  # For each: the share explained, in standard deviations above that of the shuffles.
    beyond_chance: float  # The share of the real ones that it explains, less what so many terms explain by chance.


def _fit(name: str, shape: np.ndarray, known: np.ndarray, tried: np.ndarray) -> _Fit:
    basis = _basis(shape - known @ (known.T @ shape))
    explained = ((tried @ basis) ** 2).sum(1) / ((tried**2).sum(1) + _TINY)
    by_chance = explained[1:]
    unusual = (explained - by_chance.mean()) / (by_chance.std() + _TINY)
    beyond_chance = max(0.0, 1 - (1 - explained[0]) / (1 - by_chance.mean() + _TINY))
    return _Fit(name, basis, unusual, beyond_chance)


def _could_be_chance(strongest: _Fit, fits: list[_Fit]) -> bool:
    """Tell whether shuffled standings often give some hyperparameter as strong an effect."""
    strongest_of_each = np.max([fit.unusual for fit in fits], axis=0)
    as_strong = strongest_of_each >= strongest.unusual[0] - 1e-9
    return bool(as_strong.mean() > _FALSE_ALARMS)


def _shape(column: Sequence[Any]) -> np.ndarray | None:
    """Make the terms to fit: a smooth curve over the ranks of numbers, else a level for each value.

    There are none if few values come twice.
    """
    if not any(isinstance(value, bool) or as_score(value) is None for value in column):
        numbers = np.array([as_score(value) for value in column], float)
        ranks = np.searchsorted(np.sort(numbers), numbers) / len(numbers) - 0.5
        degree = 4
        if len(column) < 24:
            degree = 2
        return ranks[:, None] ** np.arange(1, degree + 1)
    levels, codes = np.unique([repr(value) for value in column], return_inverse=True)
    if 2 * len(levels) > len(column):
        return None
    return np.eye(len(levels))[codes]


def _basis(columns: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis of what the columns span."""
    directions, sizes, _ = np.linalg.svd(columns, full_matrices=False)
    return directions[:, sizes > 1e-8]
