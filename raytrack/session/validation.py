"""The loop's side of the scheduler's validation plan."""

from typing import Any

from raytrack.engine.ports import Clock
from raytrack.metrics.lookup import score, sibling
from raytrack.policy.plan import ValidationPlan


class Validations:
    def __init__(self, plan: dict[str, Any] | None, clock: Clock) -> None:
        self._plan, self._clock = ValidationPlan(**plan or {}), clock
        self._close_to_target = False
        self._extra: int | None = None  # What the plan last asked for, if that was more than usual.
        self._since: float | None = None

    def rollouts(self, step: int, usual: int, k: int, every: int | None) -> int:
        if rollouts := self._plan.rollouts(step, usual, k, every, self._close_to_target):
            self._since, self._extra = self._clock.monotonic(), rollouts if rollouts > usual else None
        return rollouts

    def take_seconds(self) -> float:
        since, self._since = self._since, None
        return 0.0 if since is None else self._clock.monotonic() - since

    def note_score(self, metrics: dict[str, Any]) -> None:
        """A score near the target makes the plan ask for more rollouts next time."""
        metric, extra = self._plan.metric, self._extra
        if metric is None or (value := score(metric, metrics)) is None:
            return
        self._close_to_target = self._plan.is_close(value, score(f"{metric}_se", metrics))
        if extra and metric.rpartition("/")[2] == "pass_k" and score(sibling(metric, "k"), metrics) == extra:
            raise ValueError(
                f"{metric!r} has k={extra}, the raised number of rollouts that the validation plan asked for, so it is "
                "higher than at the usual k. Without k=, score_rollouts takes the number of rollouts for k; pass k= "
                "to it."
            )
