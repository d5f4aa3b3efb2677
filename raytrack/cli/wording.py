"""Put what the Tune layer says of a resume in the terms of ``raytrack sweep``, whose user passes no arguments."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

from raytrack._log import logger

_ABOUT_A_RESUME = re.compile(r"[Aa] resume cannot|[Tt]his resume|[Ww]ith num_to_keep|cannot go on to the new max_t")
_TERMS = {
    "the scheduler's max_t": "--max-steps",
    "max_t": "--max-steps",
    "num_to_keep=": "--keep ",
    "num_to_keep": "--keep",
    "max_failures": "--retries",
    "max_concurrent_trials": "--concurrent",
    "num_samples": "the number of trials",
    "grace_period and reduction_factor": "--first-rung or early_terminate",
    "checkpoint_score_attribute": "the metric",
    "checkpoint_score_order": "the metric's goal",
    "start an experiment of another name": "give another --name",
}


def reworded(message: str) -> str:
    """Name the flags in a message about a resume. Any other may quote the program, and is left alone."""
    if "\n" in message or not _ABOUT_A_RESUME.search(message):
        return message
    for argument, flag in _TERMS.items():
        message = re.sub(rf"(?<![\w/]){re.escape(argument)}(?![a-z_])", flag, message)
    return message


@contextmanager
def log_reworded() -> Iterator[None]:
    """Reword what raytrack logs meanwhile."""

    def reword(entry: logging.LogRecord) -> bool:
        entry.msg = reworded(entry.getMessage())
        entry.args = ()
        return True

    logger.addFilter(reword)
    try:
        yield
    finally:
        logger.removeFilter(reword)
