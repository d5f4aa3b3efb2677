"""The errors of a sweep's attempts, for the leaderboard and ``raytrack why``."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass

from raytrack.engine.events import Failed
from raytrack.engine.failures import last_failure
from raytrack.results.stored_sweep import StoredSweep
from raytrack.results.stored_trial import StoredTrial

# Sizes, addresses and ids differ between trials that fail for one reason.
_INCIDENTAL = re.compile(r"\b(?:0x)?[0-9a-f]*\d[0-9a-f._]*")


@dataclass
class SharedError:
    """An error and the trials that had it. ``error`` and ``trace`` are those of the newest such attempt."""

    error: str
    trace: str
    attempts: int
    trials: list[str]


def failures_of(trial: StoredTrial) -> list[Failed]:
    """List a trial's failures. Plain Ray and formats 1 and 2 have only Ray's file, whose last error is read."""
    if trial.state.state == "failed" and not trial.state.failures:
        with suppress(FileNotFoundError):
            return [last_failure(trial.folder.read("error.txt").decode(errors="replace"), trial.state.last_seen)]
    return trial.state.failures


def shared_errors(sweep: StoredSweep) -> list[SharedError]:
    """Group the failures by their error. The one that most trials had comes first."""
    groups: dict[str, list[tuple[str, Failed]]] = defaultdict(list)
    for trial, failures in zip(sweep.trials, sweep.folder.each(failures_of, sweep.trials), strict=True):
        for failure in failures:
            groups[_INCIDENTAL.sub("", failure.error)].append((trial.state.trial_id, failure))
    errors = []
    for group in groups.values():
        newest = max((failure for _, failure in group), key=lambda failure: failure.time)
        trial_ids = sorted({trial_id for trial_id, _ in group})
        errors.append(SharedError(newest.error, newest.trace, len(group), trial_ids))
    return sorted(errors, key=lambda error: -len(error.trials))
