"""When a loop should validate, and with how many rollouts. A scheduler makes the plan, and the loop asks it."""

import math
from dataclasses import dataclass

_CONFIRM_FACTOR = 4  # A validation that may confirm the target is this many times as large.


@dataclass(frozen=True)
class ValidationPlan:
    """Validate ``every`` so many steps, and ``at`` these. A scheduler sends it to its trials as a dict.

    The usual number of rollouts is scaled by ``early_factor``, and from the step ``late_from`` on by ``late_factor``.
    """

    metric: str | None = None
    time_attr: str = "training_iteration"
    every: int | None = None
    at: tuple[int, ...] = ()
    early_factor: float = 1.0
    late_factor: float = 1.0
    late_from: float = 0.0
    # With ``confidence``: the target, and whether scores approach it from below (1) or above (-1).
    confirm: tuple[float, int] | None = None

    def rollouts(self, step: int, usual: int, k: int = 1, every: int | None = None, close: bool = False) -> int:
        """Say how many rollouts of each prompt to draw at ``step``; 0 for no validation."""
        period = every or self.every or 1
        if step not in self.at and step % period != 0:
            return 0
        if close:
            return _CONFIRM_FACTOR * max(usual, k)
        if step >= self.late_from:
            return max(k, math.ceil(usual * self.late_factor))
        return max(k, math.ceil(usual * self.early_factor))

    def is_close(self, score: float | None, error: float | None) -> bool:
        """Tell whether the last validation came near enough to the target to make the next one larger."""
        if self.confirm is None or score is None or error is None:
            return False
        target, sign = self.confirm
        return sign * (score - target) >= -1.5 * error


def halving_schedule(rungs: list[float], max_t: float, validation_share: float) -> ValidationPlan:
    """Validate at the rungs and the end, and between them as often as validation's cost allows.

    ``validation_share`` is the part of a trial's cost that validating at every twentieth of it would take.
    """
    at = tuple(math.ceil(t) for t in (*rungs, max_t))
    if validation_share < 0.3:
        return ValidationPlan(every=math.ceil(max_t / 10), at=at, late_factor=2.0, late_from=max_t / 5)
    return ValidationPlan(every=math.ceil(max_t / 5), at=at, early_factor=0.5, late_factor=0.5)


def late_schedule(rungs: list[float], max_t: float) -> ValidationPlan:
    """Validate at the rungs, and at each twentieth from 70% on, where few trials are left and the best steps are."""
    late = (math.ceil(round(max_t * twentieths / 20, 6)) for twentieths in range(14, 21))
    steps = {math.ceil(rung) for rung in rungs}.union(late)
    return ValidationPlan(every=math.ceil(max_t), at=tuple(sorted(steps)))
