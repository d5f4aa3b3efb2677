"""Ray's results and checkpoint folders, as the engine reads them."""

import re
from typing import Any

from raytrack.metrics.lookup import as_score

Row = dict[str, Any]

# Nothing else is ever deleted as a checkpoint, and no such name can lead out of a trial's folder.
CHECKPOINT_NAME = re.compile(r"checkpoint_([0-9]{1,12})")

GLOBAL_STEP = "global_step"  # The loop's own count, from ``session.report(step=)``.
LOGGED_STEP = "logged_step"  # In a row that a program gave to ``wandb.log`` with ``step=``.
BEFORE_TRAINING = "before_training"  # True in the report of ``step=0``.


def step_of(metrics: Row) -> Any:
    step = metrics.get("training_iteration")
    return step if type(step) is int else as_score(step) or 0


def global_step_of(metrics: Row) -> int | None:
    step = as_score(metrics.get(GLOBAL_STEP))
    return int(step) if step is not None and float(step).is_integer() else None


def without_config(metrics: Row) -> Row:
    """Ray repeats the config in every result; the journal has it once for each attempt."""
    metrics = dict(metrics)
    metrics.pop("config", None)
    return metrics


def index_of(name: str) -> int:
    """-1 for the folders of a plain Train run, which are only ever read."""
    digits = name.rpartition("_")[2]
    return int(digits) if digits.isdecimal() else -1


def checkpoint_name(index: int) -> str:
    return f"checkpoint_{index:06d}"
