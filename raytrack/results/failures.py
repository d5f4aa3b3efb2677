"""The errors of a sweep's attempts, for the leaderboard, ``raytrack why`` and ``logs``."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace

from raytrack._masking import masked_lines
from raytrack.engine import causes
from raytrack.engine.events import STALL, Failed
from raytrack.engine.failures import last_failure
from raytrack.engine.trial import TrialState
from raytrack.results.stored_sweep import StoredSweep
from raytrack.results.stored_trial import StoredTrial
from raytrack.store import logs

_ACTOR_LOST = re.compile(r"^The actor \w+ is unavailable: .*")


@dataclass
class SharedError:
    """An error and the trials that had it. ``error``, ``trace`` and ``log`` are those of the newest such attempt."""

    error: str
    trace: str
    attempts: int
    trials: list[str]
    failed: list[str] = field(default_factory=list)  # Those of the trials that it ended. The others were retried.
    recovered: bool = False  # It ended none.
    stalled: bool = False
    steps: list[float] = field(default_factory=list)  # The last ones before it, in order.
    log: str | None = None  # A path in storage.


@dataclass
class _Occurrence:
    trial: StoredTrial
    failure: Failed
    ended_the_trial: bool


def failures_of(trial: StoredTrial) -> list[Failed]:
    """List a trial's failures. Plain Ray and formats 1 and 2 have only Ray's file, whose last error is read."""
    failures = trial.state.failures
    if trial.state.state == "failed" and not failures:
        with suppress(FileNotFoundError):
            failures = [last_failure(trial.folder.read("error.txt").decode(errors="replace"), trial.state.last_seen)]
    return [_fit_to_show(failure) for failure in failures]


def log_of(trial: StoredTrial, failure: Failed) -> str | None:
    """Find the path of the file that has the output of the attempt that failed, or else the stacks of its stall."""
    if failure.log:
        return f"{trial.folder.path}/{failure.log}"
    earlier = [log for log in logs.listed(trial.folder) if log.began <= failure.time]
    for log in reversed(earlier):
        if not log.source or (log.source == "stacks" and failure.kind == STALL):
            return f"{trial.folder.path}/{log.name}"
    if trial.folder.has("error.txt"):
        return f"{trial.folder.path}/error.txt"
    return None


def shared_errors(sweep: StoredSweep) -> list[SharedError]:
    """Group the failures by their error. Those that ended a trial come first, and then those that most trials had."""
    groups: dict[str, list[_Occurrence]] = defaultdict(list)
    for trial, failures in zip(sweep.trials, sweep.folder.each(failures_of, sweep.trials), strict=True):
        for failure in failures:
            ended_the_trial = failure is failures[-1] and trial.state.state == "failed"
            groups[kind_of(failure)].append(_Occurrence(trial, failure, ended_the_trial))
    errors = sweep.folder.each(_shared, list(groups.values()))
    return sorted(errors, key=lambda error: (error.recovered, -len(error.trials)))


def kind_of(failure: Failed) -> str:
    """Return what the failures that are told of together have in common."""
    if failure.kind == STALL:
        return STALL
    return causes.kind_of(failure.error)


def _shared(group: list[_Occurrence]) -> SharedError:
    newest = max(group, key=lambda occurrence: (occurrence.ended_the_trial, occurrence.failure.time))
    failed = sorted(occurrence.trial.state.trial_id for occurrence in group if occurrence.ended_the_trial)
    steps = {occurrence.failure.shown_step for occurrence in group}
    return SharedError(
        error=newest.failure.error,
        trace=newest.failure.trace,
        attempts=len(group),
        trials=sorted({occurrence.trial.state.trial_id for occurrence in group}),
        failed=failed,
        recovered=not failed,
        stalled=newest.failure.kind == STALL,
        steps=sorted(step for step in steps if step is not None),
        log=log_of(newest.trial, newest.failure),
    )


def _fit_to_show(failure: Failed) -> Failed:
    """Mask a failure's secrets. Before format 4 a program's error began with its output, and the cause came last."""
    error = _ACTOR_LOST.sub("The trial's node was lost, or raytrack's process on it was.", failure.error)
    if " ends with: " in error and causes.log_in(failure.trace) and not failure.trace.endswith("…"):
        error = causes.of_error(failure.trace)
    return replace(failure, error=masked_lines(error), trace=masked_lines(failure.trace))


def has_recovered(state: TrialState) -> bool:
    """Say whether a trial had a failure and then trained to its end, or until a scheduler had seen enough."""
    was_cut_short = state.stop is not None and state.stop.cause in ("user", "diverged")
    return state.state == "finished" and bool(state.failures) and not was_cut_short
