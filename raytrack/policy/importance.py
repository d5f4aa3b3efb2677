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
_SHUFFLES, _FALSE_ALARMS = 999, 0.05


@dataclass(frozen=True)
class Effect:
    """``share`` is of the variance in the trials' standings, beyond what the effects before it explain."""

    name: str
    share: float
    mattered: bool


def standings(curves: Sequence[Sequence[tuple[float, float]]]) -> np.ndarray:
    """For each curve of steps and scores, the share of the others that it beats. Higher scores are better.

    Two trials are compared by their best scores up to the last step that both reached. So a trial gains nothing by
    having run longer.
    """
    ends = np.array([curve[-1][0] for curve in curves])
    best = np.empty((len(curves), len(curves)))
    for at, curve in enumerate(curves):
        steps, scores = np.array(curve).T
        best[at] = np.r_[np.nan, np.maximum.accumulate(scores)][np.searchsorted(steps, ends, "right")]
    met = ~np.isnan(best + best.T) & ~np.eye(len(curves), dtype=bool)
    wins = (met * ((best > best.T) + (best == best.T) / 2)).sum(1)
    return np.where(met.any(1), wins / np.maximum(met.sum(1), 1), 0.5)


def effects(values: Mapping[str, Sequence[Any]], standing: np.ndarray) -> list[Effect]:
    """The largest first. One mattered if shuffled standings rarely give any of those left so large an effect."""
    if len(standing) < FEWEST_TRIALS:
        return []
    shapes = {name: shape for name, column in values.items() if (shape := _shape(column)) is not None}
    rng, found = np.random.default_rng(0), list[Effect]()
    known = np.ones((len(standing), 1)) / np.sqrt(len(standing))
    total = float(((standing - standing.mean()) ** 2).sum())
    while shapes:
        left = standing - known @ (known.T @ standing)
        tried = np.array([left, *(rng.permutation(left) for _ in range(_SHUFFLES))])
        tried -= tried @ known @ known.T
        bases = {name: _basis(shape - known @ (known.T @ shape)) for name, shape in shapes.items()}
        explained = {name: ((tried @ basis) ** 2).sum(1) / ((tried**2).sum(1) + 1e-12) for name, basis in bases.items()}
        unusual = {name: (one - one[1:].mean()) / (one[1:].std() + 1e-12) for name, one in explained.items()}
        # What a shape of that many terms explains by chance does not count.
        beyond = {name: max(0.0, 1 - (1 - one[0]) / (1 - one[1:].mean() + 1e-12)) for name, one in explained.items()}
        shares = {name: float(share * (left @ left) / (total + 1e-12)) for name, share in beyond.items()}
        first = max(unusual, key=lambda name: unusual[name][0])
        if (np.max(list(unusual.values()), axis=0) >= unusual[first][0] - 1e-9).mean() > _FALSE_ALARMS:
            return found + [Effect(name, shares[name], False) for name in sorted(shares, key=lambda one: -shares[one])]
        found.append(Effect(first, shares[first], True))
        known = np.hstack([known, bases[first]])
        del shapes[first]
    return found


def _shape(column: Sequence[Any]) -> np.ndarray | None:
    """A smooth curve over the ranks of numbers, else a level for each value. None if few values come twice."""
    numbers = [None if isinstance(value, bool) else as_score(value) for value in column]
    if None not in numbers:
        ordered = np.sort(np.array(numbers, float))
        ranks = np.searchsorted(ordered, np.array(numbers, float)) / len(ordered) - 0.5
        return ranks[:, None] ** np.arange(1, 3 if len(column) < 24 else 5)
    levels, codes = np.unique(list(map(repr, column)), return_inverse=True)
    return np.eye(len(levels))[codes] if 2 * len(levels) <= len(column) else None


def _basis(columns: np.ndarray) -> np.ndarray:
    directions, sizes, _ = np.linalg.svd(columns, full_matrices=False)
    return directions[:, sizes > 1e-8]
