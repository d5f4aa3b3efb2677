"""The difference between two models on the same prompts."""

import math
from statistics import NormalDist

import numpy as np

from raytrack.passk.intervals import Z95


def paired_interval(differences: np.ndarray, choices: int = 1) -> tuple[float, float]:
    """A 95% interval for the mean difference on unseen prompts: Student's, widened where few prompts differ.

    If the pair was picked for its scores from among so many ``choices``, they share the 5%.
    """
    prompts = len(differences)
    if prompts < 2:
        return -1.0, 1.0
    mean = float(differences.mean())
    errors = students_t(prompts - 1)
    if choices > 1:
        errors = as_students(z_for(choices), prompts - 1)
    half = errors * paired_error(differences)
    return max(-1.0, mean - half), min(1.0, mean + half)


def paired_error(differences: np.ndarray) -> float:
    """The standard error of the mean difference.

    Thirty prompts on which two models agree leave room for a tenth of all prompts on which they do not. So up to two
    whole disagreements are added to the sum of squares, and they fade as real ones are seen.
    """
    prompts = len(differences)
    squares = float(((differences - differences.mean()) ** 2).sum())
    squares += 2 / (1 + 2 * squares)
    return math.sqrt(squares / (prompts - 1) / prompts)


def z_for(choices: int) -> float:
    """How many standard errors make a 95% interval that holds for all of so many comparisons at once."""
    return -NormalDist().inv_cdf(0.025 / choices)


def as_students(z: float, freedom: int) -> float:
    """Turn a normal quantile into Student's, by Wallace's bound. It errs high, by under 1% from 20 prompts."""
    return math.sqrt(freedom * math.expm1(z**2 / (freedom - 0.5)))


def students_t(freedom: int) -> float:
    """The 97.5% quantile, by the Cornish-Fisher expansion, which needs 3 or more degrees of freedom."""
    if freedom < 3:
        return (12.7062, 4.3027)[freedom - 1]
    z = Z95
    terms = [z, (z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96, (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384]
    return sum(term / freedom**power for power, term in enumerate(terms))
