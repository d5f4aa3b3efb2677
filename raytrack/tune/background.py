"""The driver's side of saves that are written while their trial goes on."""

import time
from functools import partial

from ray.tune.experiment import Trial
from ray.tune.schedulers import TrialScheduler

from raytrack._ray import actors, channel, trials
from raytrack._ray.channel import Note
from raytrack._ray.run import TuneRun
from raytrack.engine.sweep import Engine

_POLL_SECONDS = 0.05


class BackgroundSaves:
    """A stop or pause takes effect once its trial's saves have arrived."""

    def __init__(self, run: TuneRun, engine: Engine) -> None:
        self._run, self._engine = run, engine
        self._awaited: dict[Trial, list[str]] = {}
        self._last_failed: set[Trial] = set()
        self._polled_at = 0.0

    def in_flight(self, trial: Trial | None = None) -> bool:
        return trial in self._awaited if trial else bool(self._awaited)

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
        """Call it for each result. While the sweep waits to halt, no trial goes on to begin another save."""
        ends = stops or self._run.action == TrialScheduler.PAUSE
        if (ends or self._run.halting) and trial in self._awaited and trial.status == Trial.RUNNING:
            actors.hold(self._run.controller, trial, partial(self._decide, trial))

    def collect(self, trial: Trial) -> None:
        names = self._awaited.get(trial, [])
        while names and (receipt := channel.read(trials.folder_of(trial) / names[0])):
            channel.withdraw(trials.folder_of(trial) / names.pop(0))
            self.take(trial, receipt)
        if not names:
            self._awaited.pop(trial, None)

    def poll(self) -> None:
        if self._awaited and time.monotonic() - self._polled_at >= _POLL_SECONDS:
            self._polled_at = time.monotonic()
            for trial in list(self._awaited):
                self.collect(trial)

    def give_up(self, trial: Trial) -> None:
        """The attempt has ended. What has arrived still counts."""
        self.collect(trial)
        self._awaited.pop(trial, None)
        self._last_failed.discard(trial)

    def _decide(self, trial: Trial, decision: str) -> str | None:
        self.collect(trial)
        if trial in self._awaited or (self._run.halting and decision == TrialScheduler.CONTINUE):
            return None
        self._run.tracker.flush(trial)
        # A pause on a save that failed would throw away the steps since the one before.
        return TrialScheduler.CONTINUE if decision == TrialScheduler.PAUSE and trial in self._last_failed else decision
