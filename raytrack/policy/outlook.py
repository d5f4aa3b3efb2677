"""How much more a trial is about to learn, judged by its training rollouts."""

from collections.abc import Sequence

import numpy as np

_RECENT, _FEWEST = 0.6, 5
_TRUE_SPREAD = 0.05  # About how much configs' gains differ, in real GRPO runs.


def outlook(times: Sequence[float], pass_rates: Sequence[float], t: float) -> float:
    """The gain if the trend of the last 60% of training went on for as long again as the trial has run.

    A validation says where a trial is, and not whether it is still rising. A large learning rate often dips first.
    A trend that is mostly the rollouts' noise is shrunk towards zero.
    """
    recent = [pair for pair in zip(times, pass_rates, strict=True) if (1 - _RECENT) * t < pair[0] <= t]
    if len({time for time, _ in recent}) < _FEWEST:
        return 0.0
    x, y = np.array(recent).T
    x = x - x.mean()
    slope = (x @ y) / (x @ x)
    noise = t**2 * np.var(y - slope * x, ddof=2) / (x @ x)
    return float(np.clip(t * slope / (1 + noise / _TRUE_SPREAD**2), -1, 1))
