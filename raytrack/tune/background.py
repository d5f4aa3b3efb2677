"""The driver's side of saves that are written while their trial goes on."""

import time
from functools import partial

from ray.tune.experiment import Trial
from ray.tune.schedulers import TrialScheduler

from raytrack._log import logger
from raytrack._ray import actors, channel, trials
from raytrack._ray.channel import Note
from raytrack._ray.run import TuneRun
from raytrack.engine.sweep import Engine

_POLL_SECONDS = 0.05


class BackgroundSaves:
    """A stop or pause takes effect once its trial's saves have arrived."""

    def __init__(self, run: TuneRun, engine: Engine, grace_seconds: float) -> None:
        self._run, self._engine, self._grace_seconds = run, engine, grace_seconds
        self._awaited: dict[Trial, list[str]] = {}
        self._last_failed: set[Trial] = set()
        self._polled_at = 0.0

    def in_flight(self, trial: Trial) -> bool:
        return trial in self._awaited

    def take(self, trial: Trial, note: Note) -> None:
        """A save has begun, and may have ended too."""
        key, name = trials.key_of(trial), str(note.name)
        self._last_failed.discard(trial)
        if note.in_flight:
            self._awaited.setdefault(trial, []).append(name)
        elif note.failure:
            self._engine.save_failed(key, name, note.failure)
            self._last_failed.add(trial)
        else:
            self._engine.save_uploaded(key, name, note.manifest)

    def hold_if_needed(self, trial: Trial, stops: bool) -> None:
        """Call it for each result."""
        ends = stops or self._run.action == TrialScheduler.PAUSE
        if ends and trial in self._awaited and trial.status == Trial.RUNNING:
            actors.hold(self._run.controller, trial, partial(self._decide, trial))

    def collect(self, trial: Trial) -> None:
        names = self._awaited.get(trial, [])
        while names and (receipt := channel.take(trials.folder_of(trial) / names[0])):
            names.pop(0)
            self.take(trial, receipt)
        if not names:
            self._awaited.pop(trial, None)

    def poll(self) -> None:
        if self._awaited and time.monotonic() - self._polled_at >= _POLL_SECONDS:
            self._polled_at = time.monotonic()
            for trial in list(self._awaited):
                self.collect(trial)

    def wait(self, only: Trial | None = None) -> None:
        """Tune is about to end this trial, or all, and offers no decision that could be put off."""
        deadline = time.monotonic() + self._grace_seconds
        while waiting := [trial for trial in self._awaited if only in (None, trial)]:
            for trial in waiting:
                (self.collect if time.monotonic() < deadline else self.give_up)(trial)
            time.sleep(_POLL_SECONDS)

    def give_up(self, trial: Trial) -> None:
        """The attempt has ended. What has arrived still counts."""
        self.collect(trial)
        if lost := self._awaited.pop(trial, None):
            logger.warning(f"Trial {trial.trial_id} ended before {' and '.join(lost)} could be stored.")
        self._last_failed.discard(trial)

    def _decide(self, trial: Trial, decision: str) -> str | None:
        self.collect(trial)
        if trial in self._awaited:
            return None
        self._run.tracker.flush(trial)
        # A pause on a save that failed would throw away the steps since the one before.
        return TrialScheduler.CONTINUE if decision == TrialScheduler.PAUSE and trial in self._last_failed else decision
