"""What is going on in a sweep besides its scores: silent trials, retries and waiting requests. ``status`` shows it."""

import math
import time
from dataclasses import dataclass, field, replace

from raytrack.engine.rows import step_of
from raytrack.engine.trial import NEVER_RESUMED, TrialState
from raytrack.metrics.lookup import score
from raytrack.policy.silence import Silence
from raytrack.results.stored_sweep import StoredSweep
from raytrack.store import silences
from raytrack.store.requests import Requests

# A trial is overdue after this many of its steps, and no sooner than after these seconds.
_OVERDUE_STEPS = 5
_OVERDUE_SECONDS = 10.0
_OVERDUE_START_SECONDS = 60.0
# The driver has listed a silence by then. A trial that has not reported for longer gives other signs of progress.
_UNLISTED_SECONDS = 75.0
_IDLE_SECONDS = 45.0  # Longer than it takes to start the next trial where there is room.


@dataclass
class TrialActivity:
    """``status --json`` prints these fields with the trial's others."""

    retries: int = 0
    diverged: bool = False
    silent_seconds: float | None = None  # Since a running trial last made progress.
    overdue: bool = False  # That is far longer than its steps take, or half of what the watchdog allows.
    doing: str | None = None  # What it fell silent in, once the driver has said so.
    restarted_after: float | None = None  # The silence that the watchdog allows it.


@dataclass(frozen=True)
class WaitingRequest:
    """A request of ``raytrack stop`` or ``add`` that no driver has taken."""

    action: str
    trial_id: str
    changes: dict[str, object] = field(default_factory=dict)


@dataclass
class Activity:
    trials: dict[str, TrialActivity]
    requests: list[WaitingRequest]
    idle_seconds: float = 0.0  # For how long trials have been queued while none ran, if that is long.

    @property
    def longest_overdue(self) -> float:
        """The silence of the trial that has been overdue the longest, or 0."""
        return max((trial.silent_seconds or 0.0 for trial in self.trials.values() if trial.overdue), default=0.0)


def activity_of(sweep: StoredSweep) -> Activity:
    now = time.time()
    is_watched = sweep.tracked and not (sweep.finished or sweep.driver_is_gone)
    listed = {}
    if is_watched:
        listed = silences.read(sweep.folder)
    trials = {}
    for trial in sweep.trials:
        state = trial.state
        activity = TrialActivity(retries=len(state.failures))
        if state.state == "failed":
            activity.retries = max(0, activity.retries - 1)
        activity.diverged = state.has_diverged
        if is_watched and _is_working(state):
            activity = _with_silence(activity, state, listed.get(state.trial_id), now)
        trials[state.trial_id] = activity
    activity_of_all = Activity(trials, _waiting_requests(sweep))
    if is_watched:
        activity_of_all.idle_seconds = _idle_seconds([trial.state for trial in sweep.trials], now)
    return activity_of_all


def _idle_seconds(states: list[TrialState], now: float) -> float:
    present = {state.state for state in states}
    last_seen = max((state.last_seen for state in states), default=0.0)
    if "running" in present or "queued" not in present or not last_seen or now - last_seen < _IDLE_SECONDS:
        return 0.0
    return now - last_seen


def _with_silence(activity: TrialActivity, state: TrialState, listed: Silence | None, now: float) -> TrialActivity:
    """Add a trial's silence. A short one goes by its last report, and a long one by the driver's word."""
    if listed is None or listed.since < state.last_seen - 1:
        seconds = max(0.0, now - state.last_seen)
        if seconds > _UNLISTED_SECONDS:
            return activity
        return replace(activity, silent_seconds=seconds, overdue=seconds > _patience(state))

    seconds = max(0.0, now - listed.since)
    overdue = seconds > min(_patience(state), listed.allowed / 2)
    activity = replace(activity, silent_seconds=seconds, overdue=overdue, doing=listed.doing)
    if math.isfinite(listed.allowed):
        activity.restarted_after = listed.allowed
    return activity


def _is_working(state: TrialState) -> bool:
    """Tell whether a trial should be making progress. One that waits at a rung is running too."""
    if state.state != "running":
        return False
    if not state.decisions:
        return True
    decision = state.decisions[-1]
    return decision.action != "wait" or decision.time < state.started_at


def _patience(state: TrialState) -> float:
    if state.last_seen == state.started_at or state.last_row is None:
        return _OVERDUE_START_SECONDS
    step_seconds = (score("time_total_s", state.last_row) or 0.0) / max(1, step_of(state.last_row))
    return max(_OVERDUE_SECONDS, _OVERDUE_STEPS * step_seconds)


def _waiting_requests(sweep: StoredSweep) -> list[WaitingRequest]:
    if not sweep.tracked:
        return []
    requests = Requests(sweep.folder).look()
    states = {trial.state.trial_id: trial.state for trial in sweep.trials}
    added = {state.added.trial_id for state in states.values() if state.added}
    waiting = []
    for addition in requests.additions:
        if addition.trial_id not in added:
            waiting.append(WaitingRequest("add", addition.trial_id, addition.changes))
    for trial_id in requests.stops:
        if trial_id not in states or not _has_been_stopped(states[trial_id]):
            waiting.append(WaitingRequest("stop", trial_id))
    return waiting


def _has_been_stopped(state: TrialState) -> bool:
    return state.state in NEVER_RESUMED or any(decision.cause == "user" for decision in state.decisions)
