"""Choose the next config from the scores at the first rung.

The model is a Gaussian process with a curve for each hyperparameter, added up, and fitted to the ranks of the scores.
A sweep has few trials, and one hyperparameter usually outweighs the rest. So each gets a weight by how well the scores
are explained if it is that one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

RANDOM_START = 6  # Scores before the model is used.
_MOST_SCORES = 256
_GRID = (np.arange(12) + 0.5) / 12
_WIDTH, _BETWEEN_LEVELS = 0.35, 0.36
_LEAST_WEIGHT, _NOISE = 0.05, 0.3
_TEMPERATURE = 0.2  # In standard deviations of the ranks. Lower keeps closer to the best of each curve.


class Model(NamedTuple):
    """For each hyperparameter: the chance that it matters most, and of drawing each level or twelfth of its range."""

    weights: np.ndarray
    chances: list[np.ndarray]


def fit(levels: Sequence[int], points: np.ndarray, scores: np.ndarray) -> Model:
    """``points`` has a row for each score, and higher is better.

    A hyperparameter with ``levels`` is the index of one. With 0 it is ordered, and is a quantile of its range.
    """
    points, scores = points[-_MOST_SCORES:], scores[-_MOST_SCORES:]
    ranks = (scores[:, None] > scores).sum(1) + (scores[:, None] == scores).sum(1) / 2
    target = (ranks - ranks.mean()) / (ranks.std() + 1e-9)
    kernels = np.array([_kernel(count, column, column) for count, column in zip(levels, points.T, strict=True)])
    shared = _LEAST_WEIGHT * kernels.sum(0) + _NOISE * np.eye(len(target)) + 1
    roots = np.linalg.cholesky(kernels + shared)
    whitened = np.linalg.solve(roots, np.broadcast_to(target[:, None], (len(levels), len(target), 1)))
    likelihood = -(whitened**2).sum((1, 2)) / 2 - np.log(np.diagonal(roots, 0, 1, 2)).sum(1)
    weights = _softmax(likelihood)
    fitted = np.linalg.solve(np.tensordot(weights, kernels, 1) + shared, target)
    curves = [
        (weight + _LEAST_WEIGHT) * _kernel(count, np.arange(count) if count else _GRID, column) @ fitted
        for weight, count, column in zip(weights, levels, points.T, strict=True)
    ]
    return Model(weights, [_softmax(curve / _TEMPERATURE) for curve in curves])


def draw(levels: Sequence[int], model: Model | None, rng: np.random.Generator) -> np.ndarray:
    """A point that the model favours; without one, any point."""
    point = rng.random(len(levels))
    for at, count in enumerate(levels):
        cells = count or len(_GRID)
        cell = int(point[at] * cells) if model is None else np.searchsorted(model.chances[at].cumsum()[:-1], point[at])
        point[at] = cell if count else (cell + rng.random()) / cells
    return point


def favourite(levels: Sequence[int], model: Model) -> tuple[int, float]:
    """The hyperparameter that seems to matter most, and its best place."""
    at = int(model.weights.argmax())
    cell = int(model.chances[at].argmax())
    return at, cell if levels[at] else float(_GRID[cell])


def _kernel(levels: int, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if levels:
        return np.where(a[:, None] == b, 1.0, _BETWEEN_LEVELS)
    return np.exp(-(((a[:, None] - b) / _WIDTH) ** 2) / 2)


def _softmax(values: np.ndarray) -> np.ndarray:
    raised = np.exp(values - values.max())
    return raised / raised.sum()
