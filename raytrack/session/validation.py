"""Follow the scheduler's validation plan, for ``session.validation_rollouts``. Each ``Loop`` has a ``Validations``."""

from typing import Any

from raytrack.engine.ports import Clock
from raytrack.inside import signs
from raytrack.metrics.lookup import score, sibling
from raytrack.policy.plan import ValidationPlan


class Validations:
    def __init__(self, plan: dict[str, Any] | None, clock: Clock) -> None:
        self._plan = ValidationPlan(**(plan or {}))
        self._clock = clock
        self._close_to_target = False
        self._raised_rollouts: int | None = None  # What the plan last asked for, if that was more than usual.
        self._began: float | None = None  # When the validation began that has not been reported yet.

    def rollouts(self, step: int, usual: int, k: int, every: int | None) -> int:
        """Return the rollouts that the plan wants at this step. If it wants any, a validation begins now."""
        rollouts = self._plan.rollouts(step, usual, k, every, self._close_to_target)
        if rollouts:
            self._began = self._clock.monotonic()
            signs.begin(self, signs.VALIDATION)
            self._raised_rollouts = None
            if rollouts > usual:
                self._raised_rollouts = rollouts
        return rollouts

    def take_seconds(self) -> float:
        """End the validation that is under way, if one is, and return how long it took."""
        if self._began is None:
            return 0.0
        seconds = self._clock.monotonic() - self._began
        self._began = None
        signs.end(self)
        return seconds

    def note_score(self, metrics: dict[str, Any]) -> None:
        """Note a report's score. One near the target makes the plan ask for more rollouts next time."""
        metric = self._plan.metric
        if metric is None:
            return
        value = score(metric, metrics)
        if value is None:
            return
        self._close_to_target = self._plan.is_close(value, score(f"{metric}_se", metrics))
        raised = self._raised_rollouts
        if raised and metric.rpartition("/")[2] == "pass_k" and score(sibling(metric, "k"), metrics) == raised:
            raise ValueError(
                f"{metric!r} has k={raised}, the raised number of rollouts that the validation plan asked for, so it "
                "is higher than at the usual k. Without k=, score_rollouts takes the number of rollouts for k; "
                "pass k= to it."
            )
