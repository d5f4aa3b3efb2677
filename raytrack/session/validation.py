"""The loop's side of the scheduler's validation plan."""

import time
from typing import Any

from raytrack.metrics.checks import whole_number
from raytrack.metrics.lookup import score, sibling
from raytrack.policy.plan import ValidationPlan
from raytrack.session import destinations
from raytrack.session.attempt import attempt_of


def validation_rollouts(step: int, usual: int, *, k: int = 1, every: int | None = None) -> int:
    """How many rollouts of each prompt the scheduler wants at ``step``; 0 if it wants no validation.

    Args:
        step: In the units of the scheduler's ``time_attr``.
        usual: The rollouts a prompt that you would draw without a plan.
        k: The answer is never below it.
        every: Your own period, in place of the plan's. With neither, every step validates.
    """
    whole_number("step", step, least=0)
    if whole_number("usual", usual) < whole_number("k", k):
        raise ValueError(f"usual={usual} rollouts are too few for k={k}")
    if every is not None:
        whole_number("every", every)
    destination = destinations.current()
    plan = ValidationPlan(**(destination and destination.plan) or {})
    attempt = attempt_of(destination)
    rollouts = plan.rollouts(step, usual, k, every, attempt.close_to_target)
    if rollouts:
        attempt.validating_since = time.monotonic()
        attempt.extra_rollouts = rollouts if rollouts > usual else None
    return rollouts


def note_score(destination: Any, metrics: dict[str, Any]) -> None:
    """A score near the target makes the plan ask for more rollouts next time."""
    if not (destination and destination.plan):
        return
    if (value := score(destination.plan["metric"], metrics)) is None:
        return
    plan, attempt = ValidationPlan(**destination.plan), attempt_of(destination)
    attempt.close_to_target = plan.is_close(value, score(f"{plan.metric}_se", metrics))
    metric, extra = str(plan.metric), attempt.extra_rollouts
    if extra and metric.rpartition("/")[2] == "pass_k" and score(sibling(metric, "k"), metrics) == extra:
        raise ValueError(
            f"{metric!r} has k={extra}, the raised number of rollouts that the validation plan asked for, so it is "
            "higher than at the usual k. Without k=, score_rollouts takes the number of rollouts for k; pass k= to it."
        )
