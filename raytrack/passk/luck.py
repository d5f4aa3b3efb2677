"""How much of a score is the luck of its rollouts, and what is left of the best of many scores without it.

The rollouts of different validations are drawn apart, so their noise is independent. That is all that is assumed.
"""

import math

import numpy as np

from raytrack.passk.estimators import pass_at_k

_CHANCES = np.sin(np.linspace(0, math.pi / 2, 41)).clip(1e-6, 1 - 1e-12) ** 2  # They lie closest near 0 and 1.
_REACH = 12  # In standard errors. A score that is further from the winner's says nothing of it.
_ADDED_NOISE = 0.7  # In standard errors. Less would leave the estimate noisier, and more would pick a worse winner.
_REPLAYS = 500
_MOST_REPLAYED = 2000


def rollout_noise(n: np.ndarray, passes: np.ndarray, k: int) -> float:
    """Estimate the standard error of a pass@k whose rollouts are drawn again. It needs two rollouts of a prompt.

    The reported ``pass_k_se`` errs high with fewer than 2k rollouts. This does not, as it fits how the prompts'
    chances of passing are spread, and takes the variance that those chances give.
    """
    variance = 0.0
    for rollouts in np.unique(n).tolist():
        prompts_by_passes = np.bincount(passes[n == rollouts], minlength=rollouts + 1)
        likelihood = _binomial(rollouts)
        seen = prompts_by_passes > 0
        shares = _fit_shares(likelihood[seen], prompts_by_passes[seen], rounds=200)
        estimates = pass_at_k(rollouts, np.arange(rollouts + 1), k)
        variances = estimates**2 @ likelihood - (estimates @ likelihood) ** 2
        variance += prompts_by_passes.sum() * float(shares @ variances)
    return math.sqrt(max(variance, 0.0)) / len(n)


def without_luck(score: float, error: float, scores: np.ndarray, errors: np.ndarray) -> float:
    """Estimate the true value of the ``score`` that won. ``scores`` has them all, and higher ones are better.

    Two estimates are averaged. The first errs a little high, and the second a little low and is noisier. The second
    replays the choice, so it is left out if a higher score was passed over, as one without a checkpoint is.
    """
    if error <= 0:
        return score
    near = np.abs(scores - score) <= _REACH * error
    estimate = _shrunk(score, error, scores[near], errors[near])
    if score >= scores.max():
        estimate = (estimate + _replayed(scores[near], errors[near])) / 2
    return min(score, estimate)


def _shrunk(score: float, error: float, scores: np.ndarray, errors: np.ndarray) -> float:
    """Fit how the true scores are spread, and return the mean of those that could have given this one."""
    truths = np.linspace(scores.min(), scores.max(), 40)
    likelihood = _normal(scores[:, None] - truths, errors[:, None])
    shares = _fit_shares(likelihood, np.ones(len(scores)), rounds=60)
    weights = shares * _normal(score - truths, error)
    return float(weights @ truths / weights.sum())


def _replayed(scores: np.ndarray, errors: np.ndarray) -> float:
    """Choose a winner on one part of the evidence, and score it on the other.

    Noise that is added to a score, and taken from a copy of it in the inverse proportion, leaves the two independent.
    Unlike a split of the prompts, that keeps what a model really does better on these prompts.
    """
    best_first = np.argsort(-scores, kind="stable")[:_MOST_REPLAYED]
    scores = scores[best_first]
    noise = np.random.default_rng(0).standard_normal((_REPLAYS, len(scores))) * errors[best_first]
    noise = np.concatenate([noise, -noise])
    winners = (scores + _ADDED_NOISE * noise).argmax(1)
    winners_noise = noise[np.arange(len(noise)), winners]
    return float((scores[winners] - winners_noise / _ADDED_NOISE).mean())


def _fit_shares(likelihood: np.ndarray, counts: np.ndarray, rounds: int) -> np.ndarray:
    """Fit a mixture by expectation-maximisation. Each row is something seen, and each column a possible cause."""
    shares = np.full(likelihood.shape[1], 1 / likelihood.shape[1])
    for _ in range(rounds):
        shares *= (counts / (likelihood @ shares)) @ likelihood / counts.sum()
    return shares


def _normal(gaps: np.ndarray, errors: np.ndarray | float) -> np.ndarray:
    """The normal density without its constant. It is never zero, so that it can divide."""
    return np.exp(-0.5 * np.minimum((gaps / errors) ** 2, 400))


def _binomial(n: int) -> np.ndarray:
    """The chance of each count of passes, by row, for each of ``_CHANCES``."""
    passes = np.arange(n + 1)[:, None]
    log_factorials = np.cumsum(np.log(np.maximum(passes, 1)), axis=0)
    log_ways = log_factorials[-1] - log_factorials - log_factorials[::-1]
    return np.exp(log_ways + passes * np.log(_CHANCES) + (n - passes) * np.log1p(-_CHANCES))
