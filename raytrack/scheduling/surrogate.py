"""Choose the next config from the scores at the first rung, and say which configs to be patient with.

The model is a Gaussian process with a curve for each hyperparameter, added up. A sweep has few trials, and one
hyperparameter usually outweighs the rest. So each gets a weight by how well the scores are explained if it is that one.

A hyperparameter with ``levels`` is the index of one. With 0 it is ordered, and is a quantile of its range. ``points``
have a row for each score. A higher score is better, and that of a failure is minus infinity.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

RANDOM_START = 6  # Scores before the model is used.
_MOST_SCORES = 256
_GRID = (np.arange(12) + 0.5) / 12
_WIDTH, _BETWEEN_LEVELS = 0.35, 0.36
_LEAST_WEIGHT, _NOISE = 0.05, 0.3
_TEMPERATURE = 0.2  # In standard deviations of the target. Lower keeps closer to the best of each curve.
_MOST_MOVE, _MOST_ALLOWANCE = 6, 3  # In standard errors of a score.
_ALLOWANCE_FOR_A_MOVE = 1.5


class Model(NamedTuple):
    """For each hyperparameter: the chance that it matters most, and of drawing each level or twelfth of its range."""

    weights: np.ndarray
    chances: list[np.ndarray]


def ranks(scores: np.ndarray) -> np.ndarray:
    """What to ``fit`` to the scores of trials that have ended."""
    places = (scores[:, None] > scores).sum(1) + (scores[:, None] == scores).sum(1) / 2
    return _standardized(places)


def gains(scores: np.ndarray, error: float) -> np.ndarray:
    """What to ``fit`` to early scores, whose standard error is ``error``.

    The run that ends best often begins by getting worse, so only a lead over the median counts. Leads that are no
    larger than the noise count for little.
    """
    scored, target = np.isfinite(scores), np.full(len(scores), -1.0)
    if scored.any():
        target[scored] = _standardized(np.maximum(scores[scored], np.median(scores[scored])), error)
    return target


def fit(levels: Sequence[int], points: np.ndarray, target: np.ndarray) -> Model:
    curves = _Curves(levels, points, target)
    cells = (np.arange(count) if count else _GRID for count in levels)
    return Model(curves.weights, [_softmax(curves.at(at, one) / _TEMPERATURE) for at, one in enumerate(cells)])


def allowances(levels: Sequence[int], points: np.ndarray, scores: np.ndarray, error: float) -> np.ndarray:
    """What to add to each trial's score when it is ranked at a rung.

    Configs that barely move the score, up or down, seldom catch up later. So a trial is allowed more, the further the
    configs like its own have moved from the median. An allowance is too small to overturn a clear lead.
    """
    scored = np.isfinite(scores)
    if scored.sum() < RANDOM_START:
        return np.zeros(len(scores))
    moves = np.minimum(abs(scores[scored] - np.median(scores[scored])), _MOST_MOVE * error)
    curves = _Curves(levels, points[scored], _standardized(moves))
    expected = moves.std() * np.sum([curves.at(at, column) for at, column in enumerate(points.T)], axis=0)
    return np.clip(_ALLOWANCE_FOR_A_MOVE * expected, -_MOST_ALLOWANCE * error, _MOST_ALLOWANCE * error)


def draws(levels: Sequence[int], model: Model | None, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Points that the model favours. Without one, every six in a row cover each range evenly."""
    while True:
        parts = rng.permuted(np.tile(np.arange(RANDOM_START), (len(levels), 1)), axis=1).T
        for point in (parts + rng.random(parts.shape)) / RANDOM_START:
            for at, count in enumerate(levels):
                if model is not None:
                    cell = np.searchsorted(model.chances[at].cumsum()[:-1], point[at])
                    point[at] = cell if count else (cell + rng.random()) / len(_GRID)
                elif count:
                    point[at] = int(point[at] * count)
            yield point


def favourite(levels: Sequence[int], model: Model) -> tuple[int, float]:
    """The hyperparameter that seems to matter most, and its best place."""
    at = int(model.weights.argmax())
    cell = int(model.chances[at].argmax())
    return at, cell if levels[at] else float(_GRID[cell])


class _Curves:
    def __init__(self, levels: Sequence[int], points: np.ndarray, target: np.ndarray) -> None:
        self._levels, self._columns, target = levels, points[-_MOST_SCORES:].T, target[-_MOST_SCORES:]
        kernels = np.array([_kernel(count, one, one) for count, one in zip(levels, self._columns, strict=True)])
        shared = _LEAST_WEIGHT * kernels.sum(0) + _NOISE * np.eye(len(target)) + 1
        roots = np.linalg.cholesky(kernels + shared)
        whitened = np.linalg.solve(roots, np.broadcast_to(target[:, None], (len(levels), len(target), 1)))
        self.weights = _softmax(-(whitened**2).sum((1, 2)) / 2 - np.log(np.diagonal(roots, 0, 1, 2)).sum(1))
        self._fitted = np.linalg.solve(np.tensordot(self.weights, kernels, 1) + shared, target)

    def at(self, which: int, places: np.ndarray) -> np.ndarray:
        near = _kernel(self._levels[which], places, self._columns[which])
        return np.asarray((self.weights[which] + _LEAST_WEIGHT) * near @ self._fitted)


def _standardized(values: np.ndarray, least_spread: float = 0.0) -> np.ndarray:
    return np.asarray((values - values.mean()) / (max(values.std(), least_spread) or 1))


def _kernel(levels: int, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if levels:
        return np.where(a[:, None] == b, 1.0, _BETWEEN_LEVELS)
    return np.exp(-(((a[:, None] - b) / _WIDTH) ** 2) / 2)


def _softmax(values: np.ndarray) -> np.ndarray:
    raised = np.exp(values - values.max())
    return raised / raised.sum()
