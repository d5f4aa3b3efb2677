"""Choose the next config from the scores at the first rung, and say which configs to be patient with.

The model is a Gaussian process with a curve for each hyperparameter, added up. A sweep has few trials, and one
hyperparameter usually outweighs the rest. So each gets a weight by how well the scores are explained if it is that one.

A hyperparameter with ``levels`` is the index of one. With 0 it is ordered, and is a quantile of its range. ``points``
have a row for each score. A higher score is better, and that of a failure is minus infinity.

The searchers call ``fit`` and ``draws``, and ``planned.py`` calls ``allowances``.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

RANDOM_START = 6  # Scores before the model is used.
_MOST_SCORES = 256
_GRID = (np.arange(12) + 0.5) / 12
_WIDTH = 0.35  # Of the kernel of an ordered hyperparameter, in quantiles.
_BETWEEN_LEVELS = 0.36  # How alike two different levels are taken to be.
_LEAST_WEIGHT = 0.05
_NOISE = 0.3
_TEMPERATURE = 0.2  # In standard deviations of the target. Lower keeps closer to the best of each curve.
_MOST_MOVE = 6  # In standard errors of a score, as is the next.
_MOST_ALLOWANCE = 3
_ALLOWANCE_FOR_A_MOVE = 1.5


@dataclass(frozen=True)
class Model:
    """For each hyperparameter: the chance that it matters most, and of drawing each level or twelfth of its range."""

    weights: np.ndarray
    chances: list[np.ndarray]


def ranks(scores: np.ndarray) -> np.ndarray:
    """Make a target for ``fit`` from the scores of trials that have ended."""
    beaten = (scores[:, None] > scores).sum(1)
    tied = (scores[:, None] == scores).sum(1)
    return _standardized(beaten + tied / 2)


def gains(scores: np.ndarray, error: float) -> np.ndarray:
    """Make a target for ``fit`` from early scores, whose standard error is ``error``.

    The run that ends best often begins by getting worse, so only a lead over the median counts. Leads that are no
    larger than the noise count for little.
    """
    scored = np.isfinite(scores)
    target = np.full(len(scores), -1.0)
    if scored.any():
        target[scored] = _standardized(np.maximum(scores[scored], np.median(scores[scored])), error)
    return target


def fit(levels: Sequence[int], points: np.ndarray, target: np.ndarray) -> Model:
    """Fit the curves, and turn each into the chances of drawing its cells."""
    curves = _Curves(levels, points, target)
    chances = []
    for dimension, count in enumerate(levels):
        cells = _GRID
        if count:
            cells = np.arange(count)
        chances.append(_softmax(curves.at(dimension, cells) / _TEMPERATURE))
    return Model(curves.weights, chances)


def allowances(levels: Sequence[int], points: np.ndarray, scores: np.ndarray, error: float) -> np.ndarray:
    """Say what to add to each trial's score when it is ranked at a rung.

    Configs that barely move the score, up or down, seldom catch up later. So a trial is allowed more, the further the
    configs like its own have moved from the median. An allowance is too small to overturn a clear lead.
    """
    scored = np.isfinite(scores)
    if scored.sum() < RANDOM_START:
        return np.zeros(len(scores))
    moves = np.minimum(abs(scores[scored] - np.median(scores[scored])), _MOST_MOVE * error)
    curves = _Curves(levels, points[scored], _standardized(moves))
    parts = [curves.at(dimension, column) for dimension, column in enumerate(points.T)]
    expected = moves.std() * np.sum(parts, axis=0)
    return np.clip(_ALLOWANCE_FOR_A_MOVE * expected, -_MOST_ALLOWANCE * error, _MOST_ALLOWANCE * error)


def draws(levels: Sequence[int], model: Model | None, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield points that the model favours. Without one, every six in a row cover each range evenly."""
    while True:
        sixths = np.tile(np.arange(RANDOM_START), (len(levels), 1))
        shuffled = rng.permuted(sixths, axis=1).T
        for point in (shuffled + rng.random(shuffled.shape)) / RANDOM_START:
            for dimension, count in enumerate(levels):
                if model is not None:
                    point[dimension] = _favoured_place(model.chances[dimension], point[dimension], count, rng)
                elif count:
                    point[dimension] = int(point[dimension] * count)
            yield point


def _favoured_place(chances: np.ndarray, quantile: float, levels: int, rng: np.random.Generator) -> float:
    """Pick the cell at this quantile of the chances. An ordered hyperparameter gets a random place within it."""
    cell = int(np.searchsorted(chances.cumsum()[:-1], quantile))
    if levels:
        return cell
    return (cell + rng.random()) / len(_GRID)


def favourite(levels: Sequence[int], model: Model) -> tuple[int, float]:
    """Return the index of the hyperparameter that seems to matter most, and its best place."""
    dimension = int(model.weights.argmax())
    cell = int(model.chances[dimension].argmax())
    if levels[dimension]:
        return dimension, cell
    return dimension, float(_GRID[cell])


class _Curves:
    """The Gaussian process, fitted to the newest scores."""

    def __init__(self, levels: Sequence[int], points: np.ndarray, target: np.ndarray) -> None:
        self._levels = levels
        self._columns = points[-_MOST_SCORES:].T
        target = target[-_MOST_SCORES:]
        kernels = np.array(
            [_kernel(count, column, column) for count, column in zip(levels, self._columns, strict=True)]
        )
        shared = _LEAST_WEIGHT * kernels.sum(0) + _NOISE * np.eye(len(target)) + 1

        # For each hyperparameter, the likelihood of the target if that is the one that matters.
        roots = np.linalg.cholesky(kernels + shared)
        targets = np.broadcast_to(target[:, None], (len(levels), len(target), 1))
        whitened = np.linalg.solve(roots, targets)
        misfit = (whitened**2).sum((1, 2)) / 2
        complexity = np.log(np.diagonal(roots, 0, 1, 2)).sum(1)
        self.weights = _softmax(-misfit - complexity)
        self._fitted = np.linalg.solve(np.tensordot(self.weights, kernels, 1) + shared, target)

    def at(self, dimension: int, places: np.ndarray) -> np.ndarray:
        """Evaluate one hyperparameter's curve at these places."""
        near = _kernel(self._levels[dimension], places, self._columns[dimension])
        return np.asarray((self.weights[dimension] + _LEAST_WEIGHT) * near @ self._fitted)


def _standardized(values: np.ndarray, least_spread: float = 0.0) -> np.ndarray:
    spread = max(values.std(), least_spread) or 1
    return np.asarray((values - values.mean()) / spread)


def _kernel(levels: int, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if levels:
        return np.where(a[:, None] == b, 1.0, _BETWEEN_LEVELS)
    return np.exp(-(((a[:, None] - b) / _WIDTH) ** 2) / 2)


def _softmax(values: np.ndarray) -> np.ndarray:
    raised = np.exp(values - values.max())
    return raised / raised.sum()
