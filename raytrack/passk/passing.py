"""The rule for which rollouts pass. ``score_rollouts``, TRL and verl all use it."""

import numpy as np

_ALL_OR_NOTHING = (-1, 0, 1)
_FLOAT32_ERROR = 1e-6  # Trainers hold rewards and weights as float32, in which 0.7 + 0.3 falls short of 1.


class PartialRewards(ValueError):
    """The rewards do not say which rollouts pass. Each caller adds how its user gives a threshold."""


def passes(rewards: np.ndarray, threshold: float | None = None) -> np.ndarray:
    """Tell which rollouts pass. NaN stands for a rollout that got no reward, and fails.

    Without a threshold, 1 passes, 0 and -1 fail, and any other reward raises ``PartialRewards``.
    """
    if threshold is not None:
        return rewards >= threshold - _FLOAT32_ERROR
    judged = rewards[~np.isnan(rewards)]
    partial = np.unique(judged[~np.isin(judged, _ALL_OR_NOTHING)])
    if len(partial):
        raise PartialRewards(f"rewards such as {partial[:4].round(6).tolist()} are not all-or-nothing")
    return np.asarray(rewards == 1)


def fill_missing(rewards: np.ndarray) -> np.ndarray:
    """Replace each NaN with 0, or with the lowest reward if that is less, so that no reward is never the better one."""
    missing = np.isnan(rewards)
    return np.where(missing, rewards[~missing].min(initial=0), rewards)
