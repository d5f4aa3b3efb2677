"""The watchdog: it times each attempt's silence, learns from those that end, and finds those that have stalled.

Progress is a report, a letter, or a sign that one of the attempt's processes has posted. ``policy/silence.py`` says how
long a silence may be. The driver calls this, and acts on a stall. ``evaluations.py`` does so for evaluators.
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

from raytrack.engine.mailbox import Post, sign_address
from raytrack.engine.ports import Clock, Processes
from raytrack.engine.watch import Watch
from raytrack.inside.signs import END, EXIT, SAVE, START, STEP, VALIDATION
from raytrack.policy.silence import Pace, Silence, allowed_for_evaluation, allowed_seconds

STACKS_SECONDS = 40.0  # From a stall to the kill, if its stacks do not come.
_LOOK_SECONDS = 0.2
_FETCH_SECONDS = 5.0
_TOLD_SECONDS = 60.0  # Readers are told of a silence of this length.
_TELL_SECONDS = 10.0  # The least time between two writes for them.
_KEEP_SECONDS = 60.0  # The same, where only the pace has changed.
_PLACES = {
    START: "before its first report",
    STEP: "in a step",
    VALIDATION: "in a validation",
    SAVE: "in a save",
    END: "after its training",
    EXIT: "at its exit",
}


class Notebook(Protocol):
    """Keeps the pace for a resume, and the silences for readers. ``store/silences.py`` has it."""

    def pace(self) -> Pace: ...

    def write(self, pace: Pace, silences: Mapping[str, Silence]) -> None: ...


class Watchdog:
    """Watches one sweep. ``fixed`` is the user's ``stall_seconds``, and ``token`` makes this run's stamps unique."""

    def __init__(
        self, fixed: float | None, token: str, post: Post, processes: Processes, notebook: Notebook, clock: Clock
    ) -> None:
        self.processes = processes
        self.pace = notebook.pace()
        self._fixed = fixed
        self._token = token
        self._post = post
        self._notebook = notebook
        self._clock = clock
        self._watches_made = 0
        self._looked_at = -math.inf
        self._written_at = clock.monotonic()
        self._told: dict[str, float] = {}  # By trial id: since when readers take it to be silent.
        self._has_learnt = False  # Since the last write.

    def begin(self, is_resumed: bool = False) -> Watch:
        self._watches_made += 1
        stamp = f"{self._token}-{self._watches_made}"
        return Watch(stamp, self._clock.monotonic(), self._clock.time(), is_resumed=is_resumed)

    def is_due(self) -> bool:
        """Tell whether it is time to look at the attempts again. Tune's loop may turn a thousand times a second."""
        now = self._clock.monotonic()
        if now - self._looked_at < _LOOK_SECONDS:
            return False
        self._looked_at = now
        return True

    # Progress.

    def progress(self, watch: Watch, activity: str | None = None) -> None:
        """End a silence, and learn its length."""
        watch.count(self._clock.monotonic())
        activity = activity or watch.doing
        if watch.stall is None:
            self.pace.learn(activity, watch.silent)
            self._has_learnt = True
            # The slow step that the last attempt was killed in can be the first of this one.
            if activity == START and watch.is_resumed and watch.silent > watch.first_allowed:
                self.pace.learn(STEP, watch.silent)
        if activity == VALIDATION:
            self.pace.has_validated = True
        watch.since_report += watch.silent
        watch.unsaved += watch.silent
        self.excuse(watch)

    def excuse(self, watch: Watch) -> None:
        """End a silence that teaches nothing, as the attempt is held."""
        watch.silent = 0.0
        watch.counted_at = self._clock.monotonic()
        watch.since = self._clock.time()

    def reported(self, watch: Watch, is_last: bool, is_scored: bool) -> None:
        """Count a report, whose ``progress`` has been taken."""
        # A score in every report, such as the training's reward, does not show that a validation has been.
        has_validation = is_scored and watch.has_unscored_report
        if has_validation:
            self.pace.has_validated = True
        if not is_scored:
            watch.has_unscored_report = True
        if watch.reports:
            watch.step_seconds += watch.since_report
            self.pace.learn_step(watch.since_report, has_validation)
        watch.since_report = 0.0
        watch.reports += 1
        watch.is_after_last = is_last
        self.pace.most_reports = max(self.pace.most_reports, watch.reports)

    def saved(self, watch: Watch) -> None:
        """Hear that a checkpoint of the attempt is committed."""
        watch.unsaved = 0.0
        self.pace.learn(SAVE, 0.0)  # One that was over between two signs has been seen too.

    def validated(self) -> None:
        """Hear that a trial has scored a checkpoint late, or has run to its end."""
        self.pace.has_validated = True
        self._has_learnt = True

    # Stalls.

    def has_stalled(self, watch: Watch, is_saving: bool, stalls: int) -> bool:
        """Look at an attempt that is not held. ``stalls`` are its trial's earlier ones at this place."""
        watch.count(self._clock.monotonic())
        wait = watch.wait(is_saving)
        watch.first_allowed = allowed_seconds(self.pace, wait, self._fixed)
        watch.allowed = watch.first_allowed
        if stalls:
            watch.allowed = allowed_seconds(self.pace, replace(wait, stalls=stalls), self._fixed)
        return self._is_overdue(watch, None, _PLACES[watch.doing])

    def evaluation_has_stalled(self, watch: Watch, evaluator: str, stalls: int) -> bool:
        """Look at an evaluation. Until its first sign it only waits for resources."""
        watch.count(self._clock.monotonic())
        if watch.sign is None:
            self.excuse(watch)
        watch.allowed = allowed_for_evaluation(self.pace, _key_of(evaluator), stalls, self._fixed)
        return self._is_overdue(watch, _key_of(evaluator), "in an evaluation")

    def evaluated(self, watch: Watch, evaluator: str) -> None:
        self.progress(watch, _key_of(evaluator))
        self.forget(watch)

    def forget(self, watch: Watch) -> None:
        with suppress(OSError):
            self._post.delete(sign_address(watch.stamp))

    def _is_overdue(self, watch: Watch, activity: str | None, place: str) -> bool:
        now = self._clock.monotonic()
        is_fetch_due = now - watch.fetched_at >= min(_FETCH_SECONDS, watch.allowed / 10)
        if watch.silent < watch.allowed and not is_fetch_due:
            return False
        try:
            sign = self._post.get(sign_address(watch.stamp))
        except OSError:  # There may be a sign.
            return False
        watch.fetched_at = now
        if sign is not None and sign != watch.sign:
            self.progress(watch, activity)
            watch.sign = sign
        if watch.silent < watch.allowed:
            return False
        watch.stall = f"Stalled: no progress for {_spelt(watch.silent)} {place}."
        watch.stalled_at = now
        return True

    # What outlasts the driver.

    def write_if_due(self, watches: Mapping[str, Watch]) -> None:
        """Store the long silences of these trials if they have changed, and now and then the pace."""
        silences = {}
        period = _TELL_SECONDS
        for trial_id, watch in watches.items():
            period = min(period, watch.allowed / 10)
            if watch.silent >= min(_TOLD_SECONDS, watch.allowed / 4):
                silences[trial_id] = Silence(watch.since, watch.allowed, watch.doing)
        told = {trial_id: silence.since for trial_id, silence in silences.items()}

        now = self._clock.monotonic()
        has_news = told != self._told and now - self._written_at >= period
        is_stale = (self._has_learnt or bool(told)) and now - self._written_at >= _KEEP_SECONDS
        if not (has_news or is_stale):
            return
        self._written_at = now
        try:
            self._notebook.write(self.pace, silences)
        except OSError:  # The journal's writer says so if storage stays down.
            return
        self._told = told
        self._has_learnt = False


def _key_of(evaluator: str) -> str:
    return f"evaluator {evaluator}"


def _spelt(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h {minutes % 60:02d}m"
    return f"{minutes}m {rest:02d}s"
