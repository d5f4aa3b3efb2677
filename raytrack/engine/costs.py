"""Where the time went for which a trial held its resources."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from raytrack.engine.events import Committed, Decided, Event, Failed, Reported, Started, StateChanged
from raytrack.engine.history import History
from raytrack.engine.rows import Row
from raytrack.metrics.lookup import as_score, score

_VALIDATING = re.compile(r"timing/(eval|evaluate|evaluation|val|validate|validation)/mean")
_SAVING = re.compile(r"timing/(save|checkpoint)/mean")
_WAITING = re.compile(r"wait/(?!(report|save)/mean).+/mean")


@dataclass
class Cost:
    """In seconds. ``gpus`` is that of the last attempt, and ``gpu_seconds`` counts each attempt's own."""

    gpus: float | None = None
    gpu_seconds: float = 0.0
    starting: float = 0.0
    training: float = 0.0
    validating: float = 0.0
    saving: float = 0.0
    redone: float = 0.0
    other: float = 0.0
    crashes: int = 0
    restarting: float = 0.0  # The part of ``starting`` that followed a crash.
    lost_to_crashes: float = 0.0  # That, and the work that the crashes threw away.

    @property
    def held(self) -> float:
        return self.starting + self.training + self.validating + self.saving + self.redone + self.other


@dataclass
class _Step:
    """The time up to one report."""

    seconds: float
    saving: float
    validating: float
    waiting: float
    stands: bool
    by_ray: float

    @property
    def not_training(self) -> float:
        return self.saving + self.validating + self.waiting


@dataclass
class Attempt:
    gpus: float | None
    since: float
    until: float
    steps: list[_Step] = field(default_factory=list)
    ended: str | None = None
    crashed: bool = False  # It ended in an error, or with its driver.
    tail: float = 0.0  # From its last report to its end.
    saving_in_tail: float = 0.0  # From that report until its last save arrived.
    noticed: bool = False  # It paused because its machine was about to go.
    waiting_since: float | None = None  # At a rung, with its resources.
    waited: float = 0.0  # Since its last report.
    uploading: float = 0.0  # In its last report. The next one's ``wait/report`` has this too.
    unspanned: float = 0.0  # What its last report with a checkpoint blocked for, if that had no span for saving.

    def end_unbidden(self) -> None:
        """Plain Ray and format 1, which have no GPU counts, do not tell that from a pause."""
        self.crashed |= self.gpus is not None and not self.noticed

    def report(self, event: Reported, stands: bool) -> None:
        metrics, blocked = event.metrics, event.saving or 0.0
        until = max(self.until, event.time or score("timestamp", metrics) or 0.0)
        held = max(0.0, (score("wait/report/mean", metrics) or 0.0) - self.uploading)
        span = _span(_SAVING, metrics)
        validating = _span(_VALIDATING, metrics) or max(0.0, (event.validating or 0.0) - span)
        # A span counts where it ends. So one around a report comes a row late, with that report's own time in it.
        around = 0 < self.unspanned <= span
        saving = blocked + (max(0.0, span - self.unspanned - held) if around else span)
        waiting = max(held, self.waited) + _span(_WAITING, metrics)
        by_ray = score("time_this_iter_s", metrics) or 0.0
        self.steps.append(_Step(until - self.until, saving, validating, waiting, stands, by_ray))
        if span or blocked:
            self.unspanned = blocked if around or not span else 0.0
        self.uploading = max(0.0, blocked - (score("wait/save/mean", metrics) or 0.0))
        self.until, self.saving_in_tail, self.waited = until, 0.0, 0.0


def cost_of(attempts: Sequence[Attempt]) -> Cost:
    later = [step.seconds - step.not_training for attempt in attempts for step in attempt.steps[1:]]
    cost, after_crash = Cost(attempts[-1].gpus if attempts else None), False
    for attempt in attempts:
        cost.gpu_seconds += (attempt.gpus or 0) * (attempt.until - attempt.since)
        starting, redone = attempt.tail, 0.0
        if attempt.steps:
            # The first report ends both the start-up and a step. The step is taken to be as long as the trial's others.
            first = attempt.steps[0]
            usual = max(0.0, fmean(later)) + first.not_training if later else first.by_ray
            starting = max(0.0, first.seconds - usual)
            redone = _add_steps(cost, attempt.steps, starting) + _add_tail(cost, attempt)
        cost.starting += starting
        cost.redone += redone
        cost.crashes += attempt.crashed
        cost.restarting += starting * after_crash
        cost.lost_to_crashes += starting * after_crash + redone * attempt.crashed
        after_crash = attempt.crashed
    return cost


def _add_steps(cost: Cost, steps: list[_Step], starting: float) -> float:
    """Returns the time of those that were rolled back.

    Reports that were held back come in bursts, so only the sums of their times fit together.
    """
    kept = [step for step in steps if step.stands]
    seconds = sum(step.seconds for step in kept) - starting * steps[0].stands
    saving = min(seconds, sum(step.saving for step in kept))
    validating = min(seconds - saving, sum(step.validating for step in kept))
    waiting = min(seconds - saving - validating, sum(step.waiting for step in kept))
    cost.saving += saving
    cost.validating += validating
    cost.other += waiting
    cost.training += seconds - saving - validating - waiting
    return sum(step.seconds for step in steps if not step.stands) - starting * (not steps[0].stands)


def _add_tail(cost: Cost, attempt: Attempt) -> float:
    """Returns the time of a step that a crash cut short."""
    waiting = attempt.waited + (0.0 if attempt.waiting_since is None else attempt.until - attempt.waiting_since)
    cut_short = max(0.0, attempt.tail - waiting) if attempt.crashed else 0.0
    saving = 0.0 if attempt.crashed else min(attempt.tail, attempt.saving_in_tail)
    cost.saving += saving
    cost.other += attempt.tail - saving - cut_short
    return cut_short


def attempts_in(events: Sequence[Event]) -> list[Attempt]:
    history, position = History(events), 0
    attempts: list[Attempt] = []
    for event in events:
        attempt = attempts[-1] if attempts and attempts[-1].ended is None else None
        if isinstance(event, Started):
            if attempt:
                attempt.end_unbidden()
            since = min(event.held_since or event.time, event.time)
            attempts.append(Attempt(event.gpus, since, since))
        elif attempt and isinstance(event, Reported):
            attempt.report(event, history.stands(position))
        elif attempt and isinstance(event, Decided):
            attempt.noticed |= event.cause == "notice"
            attempt.waited += max(0.0, event.time - (attempt.waiting_since or event.time))
            attempt.waiting_since = event.time if event.action == "wait" else None
        elif attempt and isinstance(event, Committed) and event.arrived:
            attempt.saving_in_tail = max(0.0, event.arrived - attempt.until)
        elif attempt and isinstance(event, Failed):
            attempt.crashed = True
        elif attempt and isinstance(event, StateChanged):
            attempt.ended, attempt.tail = event.state, max(0.0, event.time - attempt.until)
            attempt.crashed |= event.state == "failed"
            if event.state == "queued":
                attempt.end_unbidden()
            attempt.until += attempt.tail
        position += isinstance(event, Reported)
    return attempts


def _span(names: re.Pattern[str], metrics: Row) -> float:
    return sum(as_score(value) or 0.0 for name, value in metrics.items() if names.fullmatch(str(name)))
