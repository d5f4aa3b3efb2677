"""Two kinds of uncertainty in a mean over prompts."""

import math

import numpy as np

from raytrack.passk.estimators import rollout_variance

Z95 = 1.959963984540054


def interval(estimates: np.ndarray, n: np.ndarray, k: int) -> tuple[float, float]:
    """A 95% interval for pass@k on unseen prompts: Wilson's, on a shrunk effective sample size."""
    prompts = len(estimates)
    mean = float(estimates.mean())
    dispersion = 1.0  # The variance between prompts, as a share of that of passes and fails.
    if 0 < mean < 1:
        dispersion = float(estimates.var()) / (mean * (1 - mean))
    events = prompts * min(mean, 1 - mean)
    shrunk = (events * dispersion + 1) / (events + 1)
    size = prompts / min(max(shrunk, float((k / n).mean())), 1.0)
    centre = mean + Z95**2 / (2 * size)
    half = Z95 * math.sqrt(mean * (1 - mean) / size + Z95**2 / (4 * size**2))
    scale = 1 + Z95**2 / size
    low = max(0.0, (centre - half) / scale)
    high = min(1.0, (centre + half) / scale)
    return min(mean, low), max(mean, high)


def rollout_error(estimates: np.ndarray, n: np.ndarray, c: np.ndarray, k: int) -> float:
    """The standard error of pass@k on these same prompts, where only the rollouts are drawn again."""
    mean = float(estimates.mean())
    variance = float(rollout_variance(n, c, k).mean())
    ceiling = mean * (1 - mean) * float((k / n).max())
    # Rollouts that all agree still leave room for one that does not.
    return max(math.sqrt(min(variance, ceiling) / len(n)), k / float(n.sum()))
