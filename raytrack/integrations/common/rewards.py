"""What TRL's and verl's reward functions return, as numbers."""

import math
from typing import SupportsFloat


def reward_or_nan(reward: SupportsFloat | None) -> float:
    """Return NaN for a missing reward, which ``passk.passing`` counts as a failure."""
    if reward is None:
        return math.nan
    return float(reward)
