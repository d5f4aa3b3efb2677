"""The rules by which the first release read a sweep file, where they differ from today's.

A stored sweep that it began must resume by them. The readers in this folder call these if ``first_rules`` is set.
"""

import math
import re


def metric_name(name: str, trainer: str | None) -> str:
    """Turn the name that transformers' W&B callback gives a metric into the trainer's own, which the rows have."""
    if trainer not in ("trl", "transformers"):
        return name
    if name == "train/loss":
        return "loss"
    return re.sub("^eval/", "eval_", name)


def first_rung(min_iter: int | None, max_iter: int | None, s: int, eta: float) -> float:
    """Return the step of the first rung. ``max_iter`` was a step too, and trials ended there."""
    if min_iter:
        return min_iter
    return max(1, (max_iter or 1) / eta**s)


def grid_steps(low: float, high: float, q: float) -> tuple[float, int]:
    """Return the first value and the size of a ``q_uniform`` grid, which had the multiples of ``q``."""
    first = math.ceil(low / q - 1e-9)
    last = math.floor(high / q + 1e-9)
    return first * q, last - first + 1


def are_not_logarithms(low: float, high: float) -> bool:
    """Tell whether a ``log_uniform``'s bounds look like the values themselves."""
    return 0 < low <= high < 1 or high > 700
