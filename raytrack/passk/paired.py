"""The difference between two models on the same prompts."""

import math

import numpy as np

from raytrack.passk.intervals import Z95


def paired_interval(differences: np.ndarray) -> tuple[float, float]:
    """A 95% interval for the mean difference on unseen prompts: Student's, widened where few prompts differ.

    Thirty prompts on which two models agree leave room for a tenth of all prompts on which they do not. So up to two
    whole disagreements are added to the sum of squares, and they fade as real ones are seen.
    """
    prompts = len(differences)
    mean = float(differences.mean())
    if prompts < 2:
        return -1.0, 1.0
    squares = float(((differences - mean) ** 2).sum())
    squares += 2 / (1 + 2 * squares)
    half = students_t(prompts - 1) * math.sqrt(squares / (prompts - 1) / prompts)
    return max(-1.0, mean - half), min(1.0, mean + half)


def students_t(freedom: int) -> float:
    """The 97.5% quantile, by the Cornish-Fisher expansion, which needs 3 or more degrees of freedom."""
    if freedom < 3:
        return (12.7062, 4.3027)[freedom - 1]
    z = Z95
    terms = [z, (z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96, (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384]
    return sum(term / freedom**power for power, term in enumerate(terms))
