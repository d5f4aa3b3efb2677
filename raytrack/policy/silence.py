"""How long an attempt or an evaluation may go without progress. ``engine/watchdog.py`` keeps the time.

Killing healthy work is the worse error, so each rule here can only lengthen the allowance that the others give.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, field

from raytrack.inside.signs import END, EXIT, START, STEP

_HOUR = 3600.0
FLOOR_SECONDS = _HOUR / 2
_COLD_FLOOR_SECONDS = _HOUR  # For what has yet to be seen, and for a start, which may be on a node without the model.
_BLIND_FLOOR_SECONDS = 4 * _HOUR  # While a script may turn out to report only once an epoch, or at its end.
_MARGIN = 5  # Times the longest silence that has ended well.
# Where the longest few steps lie far apart, the next may be far longer still, and the margin grows up to this.
_WIDEST_MARGIN = 100
_TAIL_STEPS = 20
_TAIL_RARITY = 100_000
_REPORTS_TO_LEARN = 10
_STEPS_FOR_THE_UNSEEN = 150  # A first validation may take as long as 100 steps.
_MOST_FOR_THE_UNSEEN = 12 * _HOUR
_AGAIN = 6  # Times as long, for each earlier stall at the same place.
# With a fixed time. Nothing after the training is tried again, so it gets its longer time at once.
_FIXED_AGAIN = 4
_FIXED_MARGIN = 2
_FIXED_FACTORS = {END: 10, EXIT: 4}


@dataclass
class Pace:
    """What a sweep has shown of how long its healthy work stays silent."""

    longest: dict[str, float] = field(default_factory=dict)  # By activity, or by evaluator.
    tail: list[float] = field(default_factory=list)  # The longest few steps, shortest first.
    steps: int = 0  # From one report to the next, in all attempts.
    step_seconds: float = 0.0  # Their sum.
    most_reports: int = 0  # Of any one attempt.
    has_validated: bool = False  # Some trial has been through a validation, or through all that it does.

    def learn(self, activity: str, seconds: float) -> None:
        self.longest[activity] = max(seconds, self.longest.get(activity, 0.0))

    def learn_step(self, seconds: float, has_validation: bool) -> None:
        """Take the time from one report to the next. Validations are long and alike, and would hide the steps' tail."""
        self.steps += 1
        self.step_seconds += seconds
        if not has_validation and (len(self.tail) < _TAIL_STEPS or seconds > self.tail[0]):
            self.tail = sorted([*self.tail, seconds])[-_TAIL_STEPS:]

    @property
    def mean_step(self) -> float:
        return self.step_seconds / max(1, self.steps)


@dataclass(frozen=True)
class Wait:
    """What is known of an attempt as it is silent."""

    activities: Collection[str] = (STEP,)  # All that it may be busy with.
    mean_step: float = 0.0  # Its own, once it has made a step.
    unsaved: float = 0.0  # The seconds of work that a kill would throw away.
    stalls: int = 0  # The trial's earlier ones at this place.


@dataclass(frozen=True)
class Silence:
    """A running trial's present silence, for those who ask how it is doing."""

    since: float
    allowed: float
    doing: str


def allowed_seconds(pace: Pace, wait: Wait, fixed: float | None) -> float:
    """Return the silence after which an attempt has stalled. ``fixed`` is the user's time, and 0 means no limit."""
    if fixed is None:
        seconds = max(_learnt(pace, wait, activity) for activity in wait.activities)
        return seconds * _AGAIN**wait.stalls
    seconds = max(_fixed(pace, activity, fixed) for activity in {*wait.activities, STEP})
    return seconds * _FIXED_AGAIN**wait.stalls


def allowed_for_evaluation(pace: Pace, evaluator: str, stalls: int, fixed: float | None) -> float:
    """Return the same for an evaluation. ``evaluator`` is its key in the pace."""
    if fixed is not None:
        return _fixed(pace, evaluator, fixed) * _FIXED_AGAIN**stalls
    if evaluator in pace.longest:
        seconds = max(_COLD_FLOOR_SECONDS, _MARGIN * pace.longest[evaluator])
    else:
        seconds = _BLIND_FLOOR_SECONDS
    return seconds * _AGAIN**stalls


def _fixed(pace: Pace, activity: str, fixed: float) -> float:
    if not fixed:
        return math.inf
    seconds = fixed * _FIXED_FACTORS.get(activity, 1)
    longest = pace.longest.get(activity, 0.0)
    if longest > fixed:  # It was seen to end well after a stall. Each later one need not be killed first.
        return max(seconds, _FIXED_MARGIN * longest)
    return seconds


def _rare_step(tail: list[float]) -> float:
    """Estimate a step that is ``_TAIL_RARITY`` times as rare as the longest few, by Hill's index of their tail."""
    if len(tail) < _TAIL_STEPS or tail[0] <= 0:
        return 0.0
    shortest, *longer = tail
    heaviness = sum(math.log(seconds / shortest) for seconds in longer) / len(longer)
    return float(min(shortest * _TAIL_RARITY**heaviness, _WIDEST_MARGIN * tail[-1]))


def _learnt(pace: Pace, wait: Wait, activity: str) -> float:
    if activity == EXIT:  # The result is safe by now.
        return max(FLOOR_SECONDS, _MARGIN * pace.longest.get(EXIT, 0.0))

    mean_step = max(wait.mean_step, pace.mean_step)
    slowness = 1.0
    if pace.mean_step:
        slowness = mean_step / pace.mean_step
    longest = max(pace.longest.get(activity, 0.0), pace.longest.get(STEP, 0.0))
    allowances = [FLOOR_SECONDS, _MARGIN * longest * slowness, _rare_step(pace.tail) * slowness, wait.unsaved]

    is_unseen = activity not in pace.longest
    if pace.most_reports < _REPORTS_TO_LEARN or (is_unseen and activity in (START, END)):
        allowances.append(_BLIND_FLOOR_SECONDS)
    if is_unseen or not pace.has_validated:
        allowances.append(_COLD_FLOOR_SECONDS)
        allowances.append(min(_STEPS_FOR_THE_UNSEEN * mean_step, _MOST_FOR_THE_UNSEEN))
    if activity in (START, END):
        allowances.append(_COLD_FLOOR_SECONDS)
    return max(allowances)
