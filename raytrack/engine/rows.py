"""Ray's results and checkpoint folders, as the engine reads them."""

import re
from typing import Any

from raytrack.metrics.lookup import as_score

Row = dict[str, Any]

# Nothing else is ever deleted as a checkpoint, and no such name can lead out of a trial's folder.
CHECKPOINT_NAME = re.compile(r"checkpoint_([0-9]{1,12})")

GLOBAL_STEP = "global_step"  # The loop's own count, from ``session.report(step=)``.
BEFORE_TRAINING = "before_training"  # True in the report of ``step=0``.


def step_of(metrics: Row) -> Any:
    """Return Ray's count of the trial's reports, or 0."""
    step = metrics.get("training_iteration")
    if type(step) is int:
        return step
    return as_score(step) or 0


def global_step_of(metrics: Row) -> int | None:
    """Return the loop's own step, if it gave a whole number."""
    step = as_score(metrics.get(GLOBAL_STEP))
    if step is None or not float(step).is_integer():
        return None
    return int(step)


def without_config(metrics: Row) -> Row:
    """Copy a result without the config, which Ray repeats in each. The journal has it once for each attempt."""
    metrics = dict(metrics)
    metrics.pop("config", None)
    return metrics


def index_of(name: str) -> int:
    """Return the number in a checkpoint's name, or -1 for a plain Train run's folders, which are only ever read."""
    digits = name.rpartition("_")[2]
    if digits.isdecimal():
        return int(digits)
    return -1


def checkpoint_name(index: int) -> str:
    return f"checkpoint_{index:06d}"
