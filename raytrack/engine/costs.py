"""Where the time went for which a trial held its resources."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from raytrack.engine.events import Committed, Decided, Event, Reported, Started, StateChanged
from raytrack.engine.history import History
from raytrack.engine.rows import Row
from raytrack.metrics.lookup import as_score, score

_VALIDATING = re.compile(r"timing/(eval|evaluate|evaluation|val|validate|validation)/mean")
_SAVING = re.compile(r"timing/(save|checkpoint)/mean")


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

    @property
    def held(self) -> float:
        return self.starting + self.training + self.validating + self.saving + self.redone + self.other


@dataclass
class _Step:
    """The time up to one report."""

    seconds: float
    saving: float
    validating: float
    stands: bool
    by_ray: float
    waited: float


@dataclass
class Attempt:
    gpus: float | None
    since: float
    until: float
    steps: list[_Step] = field(default_factory=list)
    ended: str | None = None
    tail: float = 0.0  # From its last report to its end.
    saved_in_tail: bool = False
    noticed: bool = False  # It paused because its machine was about to go.
    waiting_since: float | None = None  # At a rung, with its resources.
    waited: float = 0.0  # Since its last report.

    @property
    def interrupted(self) -> bool:
        return self.noticed or self.ended in ("queued", "failed")


def cost_of(events: Sequence[Event]) -> Cost:
    attempts = attempts_in(events)
    later = [step.seconds - step.saving - step.validating for attempt in attempts for step in attempt.steps[1:]]
    cost = Cost(attempts[-1].gpus if attempts else None)
    for attempt in attempts:
        cost.gpu_seconds += (attempt.gpus or 0) * (attempt.until - attempt.since)
        if not attempt.steps:
            cost.starting += attempt.tail
            continue
        # The first report ends both the start-up and a step. The step is taken to be as long as the trial's others.
        first = attempt.steps[0]
        usual = max(0.0, fmean(later)) + first.saving + first.validating if later else first.by_ray
        cost.starting += first.seconds - min(first.seconds, usual)
        first.seconds = min(first.seconds, usual)
        _add_steps(cost, attempt.steps)
        if attempt.ended not in ("paused", "finished") and attempt is not attempts[-1]:
            cost.redone += attempt.tail
        elif attempt.saved_in_tail and not attempt.waited:
            cost.saving += attempt.tail
        else:
            cost.other += attempt.tail
    return cost


def _add_steps(cost: Cost, steps: list[_Step]) -> None:
    """Reports that were held back come in bursts, so only the sums of their times fit together."""
    kept = [step for step in steps if step.stands]
    seconds = sum(step.seconds for step in kept)
    saving = min(seconds, sum(step.saving for step in kept))
    validating = min(seconds - saving, sum(step.validating for step in kept))
    cost.other += sum(step.waited for step in steps)
    cost.saving += saving
    cost.validating += validating
    cost.training += seconds - saving - validating
    cost.redone += sum(step.seconds for step in steps if not step.stands)


def attempts_in(events: Sequence[Event]) -> list[Attempt]:
    history, position = History(events), 0
    attempts: list[Attempt] = []
    for event in events:
        attempt = attempts[-1] if attempts and attempts[-1].ended is None else None
        if isinstance(event, Started):
            since = min(event.held_since or event.time, event.time)
            attempts.append(Attempt(event.gpus, since, since))
        elif attempt and isinstance(event, Reported):
            metrics = event.metrics
            until = max(attempt.until, event.time or score("timestamp", metrics) or 0.0)
            saving = (event.saving or 0.0) + _span(_SAVING, metrics)
            validating = _span(_VALIDATING, metrics) or max(0.0, (event.validating or 0.0) - _span(_SAVING, metrics))
            by_ray = score("time_this_iter_s", metrics) or 0.0
            waited = min(attempt.waited, until - attempt.until)
            seconds = until - attempt.until - waited
            attempt.steps.append(_Step(seconds, saving, validating, history.stands(position), by_ray, waited))
            attempt.until, attempt.saved_in_tail, attempt.waited = until, False, 0.0
        elif attempt and isinstance(event, Decided):
            attempt.noticed |= event.cause == "notice"
            attempt.waited += max(0.0, event.time - (attempt.waiting_since or event.time))
            attempt.waiting_since = event.time if event.action == "wait" else None
        elif attempt and isinstance(event, Committed):
            attempt.saved_in_tail = True
        elif attempt and isinstance(event, StateChanged):
            attempt.ended, attempt.tail = event.state, max(0.0, event.time - attempt.until)
            attempt.until += attempt.tail
        position += isinstance(event, Reported)
    return attempts


def _span(names: re.Pattern[str], metrics: Row) -> float:
    return sum(as_score(value) or 0.0 for name, value in metrics.items() if names.fullmatch(str(name)))
