"""The loop's side of the scheduler's validation plan."""

import threading
from typing import Any

from raytrack.metrics.checks import whole_number
from raytrack.metrics.lookup import score
from raytrack.policy.plan import ValidationPlan
from raytrack.session import destinations


class _Run(threading.local):
    """Ray runs each attempt at a trial on a new thread, even in a reused actor."""

    close_to_target = False


_run = _Run()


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
    return plan.rollouts(step, usual, k, every, _run.close_to_target)


def note_score(destination: destinations.Destination | None, metrics: dict[str, Any]) -> None:
    """A score near the target makes the plan ask for more rollouts next time."""
    if not (destination and destination.plan and destination.plan["confirm"]):
        return
    plan = ValidationPlan(**destination.plan)
    if (value := score(plan.metric, metrics)) is not None:
        _run.close_to_target = plan.is_close(value, score(f"{plan.metric}_se", metrics))
