"""What a sweep's winner gained over its trial's first validation, after allowing for its having been chosen.

The winner is the highest of many noisy scores, so its own lead must be large to count. The validations beside it give a
second test: their mean has much less noise for a choice to feed on. The first validation was not chosen, so its noise
counts once.

The report gives two of these intervals, for k=1 and for the largest k. Each leaves 2.5%, so that both hold in 95% of
sweeps. Most of that goes to the lower end, as that is what shows a gain.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from raytrack.passk.estimators import pass_at_k
from raytrack.passk.luck import rollout_noise
from raytrack.passk.paired import as_students, paired_error

_BELOW = 0.02  # The chance that the truth is below the interval.
_BELOW_BY_EITHER = 0.015  # That of each of the two tests. They mostly err together, so it is over half.
_ABOVE = 0.005
_Z = np.linspace(-8, 8, 321)
_NORMAL_CDF = np.array([NormalDist().cdf(z) for z in _Z])


@dataclass(frozen=True)
class Counts:
    """The rollouts and the passes of each prompt, in one validation."""

    n: np.ndarray
    passes: np.ndarray


def gain_interval(
    first: Counts, winner: Counts, neighbours: Sequence[Counts], k: int, choices: int, stretches: int
) -> tuple[float, float]:
    """Bound the winner's gain in pass@k on unseen prompts. All counts are of the same prompts, in the same order.

    Args:
        first: The trial's first validation.
        winner: The winner's.
        neighbours: The trial's validations nearest to the winner's, of those that scored no higher.
        k: The k of pass@k.
        choices: How many validations could have won.
        stretches: How many runs of a validation and its neighbours those make up.
    """
    prompts = len(first.n)
    if prompts < 2:
        return -1.0, 1.0
    before = pass_at_k(first.n, first.passes, k)
    after = np.array([pass_at_k(counts.n, counts.passes, k) for counts in (winner, *neighbours)])
    first_noise = 0.0  # One rollout does not show it, and to take it as none is the safe side.
    if first.n.min() > 1:
        first_noise = rollout_noise(first.n, first.passes, k)

    def margin(error: float, candidates: int, chance: float) -> float:
        chosen_share = max(1 - (first_noise / error) ** 2, 0.05)
        return error * as_students(_lucky_lead(candidates, chosen_share, chance), prompts - 1)

    gain = float((after[0] - before).mean())
    error = paired_error(after[0] - before)
    high = gain + margin(error, 1, _ABOVE)
    if neighbours:
        # The neighbours speak for the winner only as far as it did as well as they.
        stretch_gain = min(gain, float(after.mean() - before.mean()))
        by_itself = gain - margin(error, choices, _BELOW_BY_EITHER)
        by_stretch = stretch_gain - margin(_stretch_error(after, before), stretches, _BELOW_BY_EITHER)
        low = max(by_itself, by_stretch)
    else:
        low = gain - margin(error, choices, _BELOW)
    return max(-1.0, low), min(1.0, high)


def _stretch_error(after: np.ndarray, before: np.ndarray) -> float:
    """The standard error of several validations' mean gain over one.

    Where passes are rare, a first validation that was unlucky also looks steady. So it is taken to be at least as
    noisy as the later ones are among themselves.
    """
    validations, prompts = after.shape
    centred = after - after.mean(1, keepdims=True)
    noise = float(centred.var(0, ddof=1).mean())
    least = math.sqrt(noise * (1 + 1 / validations) / prompts)
    return max(least, paired_error(after.mean(0) - before))


def _lucky_lead(candidates: int, chosen_share: float, chance: float) -> float:
    """Find the lead, in standard errors, that the best of equal candidates has over one control with this ``chance``.

    It is Dunnett's critical value. ``chosen_share`` of the lead's variance is the candidate's, and the rest the
    control's.
    """
    weights = np.exp(-(_Z**2) / 2)
    weights /= weights.sum()
    control = math.sqrt(1 - chosen_share) * _Z
    leads = np.linspace(1, 7, 41)
    all_below = np.interp((leads[:, None] + control) / math.sqrt(chosen_share), _Z, _NORMAL_CDF) ** candidates
    return float(np.interp(1 - chance, all_below @ weights, leads))
