"""Work out from a trial's events where the time went for which it held its resources.

``attempts_in`` folds the events into a record of each attempt, and ``cost_of`` adds those up. Readers of a stored sweep
call both.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from raytrack.engine.events import STALL, Committed, Decided, Event, Failed, Reported, Started, StateChanged
from raytrack.engine.history import History
from raytrack.engine.rows import Row
from raytrack.metrics.lookup import as_score, score

_VALIDATING = re.compile(r"timing/(eval|evaluate|evaluation|val|validate|validation)/mean")
_SAVING = re.compile(r"timing/(save|checkpoint)/mean")
_WAITING = re.compile(r"wait/(?!(report|save)/mean).+/mean")


@dataclass
class Cost:
    """A trial's time, in seconds. ``gpus`` is that of the last attempt, and ``gpu_seconds`` counts each one's own."""

    gpus: float | None = None
    gpu_seconds: float = 0.0
    starting: float = 0.0
    training: float = 0.0
    validating: float = 0.0
    saving: float = 0.0
    redone: float = 0.0
    stalled: float = 0.0  # Without progress, until raytrack ended the attempt.
    other: float = 0.0
    crashes: int = 0
    restarting: float = 0.0  # The part of ``starting`` that followed a crash.
    lost_to_crashes: float = 0.0  # That, and the work that the crashes threw away.
    stalls: int = 0  # They are not among the crashes.
    lost_to_stalls: float = 0.0  # ``stalled``, the work that the stalls threw away, and the starts after them.

    @property
    def held(self) -> float:
        return self.starting + self.training + self.validating + self.saving + self.redone + self.stalled + self.other


@dataclass
class _Step:
    """The time up to one report."""

    seconds: float
    saving: float
    validating: float
    waiting: float
    stands: bool  # No restore has rolled it back.
    by_ray: float  # Its seconds as Ray timed them.

    @property
    def not_training(self) -> float:
        return self.saving + self.validating + self.waiting


@dataclass
class TimedAttempt:
    """The times of one attempt, as its trial's journal has them."""

    gpus: float | None
    since: float
    until: float
    steps: list[_Step] = field(default_factory=list)
    ended: str | None = None  # The state that it left its trial in.
    crashed: bool = False  # It ended in an error, or with its driver.
    silent: float | None = None  # The seconds without progress that it was ended for.
    tail: float = 0.0  # From its last report to its end, less ``stalled``.
    stalled: float = 0.0
    saving_in_tail: float = 0.0  # From that report until its last save arrived.
    noticed: bool = False  # It paused because its machine was about to go.
    waiting_since: float | None = None  # At a rung, with its resources.
    waited: float = 0.0  # Since its last report.
    uploading: float = 0.0  # In its last report. The next one's ``wait/report`` has this too.
    unspanned: float = 0.0  # What its last report with a checkpoint blocked for, if that had no span for saving.

    def apply(self, event: Event) -> None:
        """Take any event of this attempt other than its start or a report."""
        match event:
            case Decided():
                self._decided(event)
            case Committed() if event.arrived:
                self.saving_in_tail = max(0.0, event.arrived - self.until)
            case Failed():
                self.crashed = True
                if event.kind == STALL:
                    self.silent = event.silent or 0.0
            case StateChanged():
                self._end(event)

    def end_unbidden(self) -> None:
        """Count an end that nobody ordered as a crash, unless a notice explains it.

        Plain Ray and format 1, which have no GPU counts, do not tell such an end from a pause.
        """
        if self.gpus is not None and not self.noticed:
            self.crashed = True

    def report(self, event: Reported, stands: bool) -> None:
        """Add the step that this report ends."""
        metrics = event.metrics
        until = max(self.until, event.time or score("timestamp", metrics) or 0.0)
        blocked = event.saving or 0.0  # By this report's own save.
        held = max(0.0, _seconds("wait/report/mean", metrics) - self.uploading)  # By Tune, at the report before.
        saving_span = _span(_SAVING, metrics)
        validating = _span(_VALIDATING, metrics) or max(0.0, (event.validating or 0.0) - saving_span)

        # A span counts where it ends. So one around a report comes a row late, with that report's own time in it.
        if 0 < self.unspanned <= saving_span:
            saving = blocked + max(0.0, saving_span - self.unspanned - held)
            self.unspanned = blocked
        else:
            saving = blocked + saving_span
            if saving_span:
                self.unspanned = 0.0
            elif blocked:
                self.unspanned = blocked

        waiting = max(held, self.waited) + _span(_WAITING, metrics)
        by_ray = _seconds("time_this_iter_s", metrics)
        self.steps.append(_Step(until - self.until, saving, validating, waiting, stands, by_ray))
        self.uploading = max(0.0, blocked - _seconds("wait/save/mean", metrics))
        self.until = until
        self.saving_in_tail = 0.0
        self.waited = 0.0

    def _decided(self, event: Decided) -> None:
        if event.cause == "notice":
            self.noticed = True
        if self.waiting_since:
            self.waited += max(0.0, event.time - self.waiting_since)
        self.waiting_since = None
        if event.action == "wait":
            self.waiting_since = event.time

    def _end(self, event: StateChanged) -> None:
        self.ended = event.state
        self.tail = max(0.0, event.time - self.until)
        self.until += self.tail
        self.stalled = min(self.tail, self.silent or 0.0)
        self.tail -= self.stalled
        if event.state == "failed":
            self.crashed = True
        elif event.state == "queued":
            self.end_unbidden()


def attempts_in(events: Sequence[Event]) -> list[TimedAttempt]:
    """Fold a trial's events into the times of its attempts."""
    history = History(events)
    attempts: list[TimedAttempt] = []
    reports = 0
    for event in events:
        is_running = bool(attempts) and attempts[-1].ended is None
        if isinstance(event, Started):
            if is_running:
                attempts[-1].end_unbidden()
            since = min(event.held_since or event.time, event.time)
            attempts.append(TimedAttempt(event.gpus, since=since, until=since))
        elif isinstance(event, Reported):
            if is_running:
                attempts[-1].report(event, history.stands(reports))
            reports += 1
        elif is_running:
            attempts[-1].apply(event)
    return attempts


def cost_of(attempts: Sequence[TimedAttempt]) -> Cost:
    """Add up the attempts of one trial."""
    cost = Cost()
    usual_training = _usual_training(attempts)
    before: TimedAttempt | None = None
    for attempt in attempts:
        cost.gpus = attempt.gpus
        cost.gpu_seconds += (attempt.gpus or 0) * (attempt.until - attempt.since)
        starting = _starting(attempt, usual_training)
        redone = 0.0
        if attempt.steps:
            redone = _add_steps(cost, attempt.steps, starting) + _add_tail(cost, attempt)
        cost.starting += starting
        cost.redone += redone
        cost.stalled += attempt.stalled

        if attempt.silent is not None:
            cost.stalls += 1
            cost.lost_to_stalls += attempt.stalled + redone
        elif attempt.crashed:
            cost.crashes += 1
            cost.lost_to_crashes += redone
        if before and before.silent is not None:
            cost.lost_to_stalls += starting
        elif before and before.crashed:
            cost.restarting += starting
            cost.lost_to_crashes += starting
        before = attempt
    return cost


def _usual_training(attempts: Sequence[TimedAttempt]) -> float | None:
    """Return the mean training time of the steps that are not the first of their attempt, if there are any."""
    seconds = []
    for attempt in attempts:
        seconds += [step.seconds - step.not_training for step in attempt.steps[1:]]
    if not seconds:
        return None
    return max(0.0, fmean(seconds))


def _starting(attempt: TimedAttempt, usual_training: float | None) -> float:
    """Estimate an attempt's start-up. Its first report ends both that and a step, which is taken to be a usual one."""
    if not attempt.steps:
        return attempt.tail
    first = attempt.steps[0]
    if usual_training is None:
        return max(0.0, first.seconds - first.by_ray)
    return max(0.0, first.seconds - (usual_training + first.not_training))


def _add_steps(cost: Cost, steps: list[_Step], starting: float) -> float:
    """Add the steps that stand to ``cost``, and return the time of those that were rolled back.

    Reports that were held back come in bursts, so only the sums of their times fit together.
    """
    kept = [step for step in steps if step.stands]
    seconds = sum(step.seconds for step in kept)
    rolled_back = sum(step.seconds for step in steps if not step.stands)
    if steps[0].stands:
        seconds -= starting
    else:
        rolled_back -= starting

    saving = min(seconds, sum(step.saving for step in kept))
    validating = min(seconds - saving, sum(step.validating for step in kept))
    waiting = min(seconds - saving - validating, sum(step.waiting for step in kept))
    cost.saving += saving
    cost.validating += validating
    cost.other += waiting
    cost.training += seconds - saving - validating - waiting
    return rolled_back


def _add_tail(cost: Cost, attempt: TimedAttempt) -> float:
    """Add the time after the last report to ``cost``, but for a step that a crash cut short, whose time is returned."""
    if not attempt.crashed:
        saving = min(attempt.tail, attempt.saving_in_tail)
        cost.saving += saving
        cost.other += attempt.tail - saving
        return 0.0
    waiting = attempt.waited
    if attempt.waiting_since is not None:
        waiting += attempt.until - attempt.waiting_since
    cut_short = max(0.0, attempt.tail - waiting)
    cost.other += attempt.tail - cut_short
    return cut_short


def _seconds(name: str, metrics: Row) -> float:
    return score(name, metrics) or 0.0


def _span(names: re.Pattern[str], metrics: Row) -> float:
    """Add up the timers whose names match."""
    return sum(as_score(value) or 0.0 for name, value in metrics.items() if names.fullmatch(str(name)))
