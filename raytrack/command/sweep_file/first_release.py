"""Where the first release of ``raytrack sweep`` read a file otherwise. A sweep that it began resumes by these."""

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
    return min_iter or max(1, (max_iter or 1) / eta**s)


def grid_steps(low: float, high: float, q: float) -> tuple[float, int]:
    """Return the first value and the size of a ``q_uniform`` grid, which had the multiples of ``q``."""
    first, last = math.ceil(low / q - 1e-9), math.floor(high / q + 1e-9)
    return first * q, last - first + 1


def are_not_logarithms(low: float, high: float) -> bool:
    return 0 < low <= high < 1 or high > 700
