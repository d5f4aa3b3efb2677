"""Tell trials to save, when their node is drained or the driver is told to end."""

import signal
import threading
import time
from dataclasses import replace
from typing import Any

from ray.tune import Callback
from ray.tune.experiment import Trial
from ray.util import remove_placement_group

from raytrack._log import logger
from raytrack._ray import actors, channel, trials
from raytrack._ray.channel import Brief
from raytrack._ray.run import TuneRun

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]
_POLL_SECONDS = 0.25
_EXIT_SECONDS = 6.0  # Of the grace period, for Ray's last snapshot and the process's exit.
_users_handlers: dict[int, Any] = {}


def note_users_handlers() -> None:
    """``ray.init`` and ``tune.run`` replace them, so this is also called when the callback is made."""
    for number in _SIGNALS:
        handler = signal.getsignal(number)
        if not callable(handler):
            _users_handlers.pop(number, None)
        elif str(getattr(handler, "__module__", "")).partition(".")[0] not in ("ray", "raytrack"):
            _users_handlers[number] = handler


def _clear(trial: Trial) -> bool:
    """Whether the attempt made a handle. Ray would keep the placement groups of its actors until the job ends."""
    folder = trials.folder_of(trial)
    channel.withdraw(folder)
    groups = channel.take(channel.groups(folder))
    for group in groups or ():
        remove_placement_group(group)
    return groups is not None


class _Exit(Callback):
    """Last in line, so that every other callback gets its ``on_experiment_end``."""

    def __init__(self, code: object) -> None:
        self._code = code

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        raise SystemExit(self._code)


class Notices:
    def __init__(self, run: TuneRun, grace_seconds: float) -> None:
        self._run = run
        self._wait_seconds = max(grace_seconds / 2, grace_seconds - _EXIT_SECONDS)
        self._briefs: dict[Trial, Brief] = {}
        self._asked: set[Trial] = set()
        self._polled_at = 0.0
        self._signal: tuple[str, float] | None = None
        self._replaced: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():
            note_users_handlers()
            self._replaced = {number: signal.signal(number, self._on_signal) for number in _SIGNALS}

    @property
    def signalled(self) -> bool:
        return self._signal is not None

    def began(self, trial: Trial, brief: Brief) -> None:
        self._post(trial, brief)

    def ask_to_save(self, trial: Trial) -> None:
        if trial in self._briefs and trial not in self._asked:
            self._asked.add(trial)
            self._post(trial, replace(self._briefs[trial], save_requests=self._briefs[trial].save_requests + 1))

    def saved(self, trial: Trial) -> None:
        self._asked.discard(trial)

    def ended(self, trial: Trial) -> None:
        run = self._run
        self._asked.discard(trial)
        if self._briefs.pop(trial, None) and _clear(trial):
            actors.drop_idle(run.controller)  # The actors that it started end only with its process.
        if run.noticed.pop(trial.trial_id, None) and not self.signalled:
            actors.drop_idle(run.controller)
            if trial.trial_id in run.paused_on_notice and trial.status == Trial.PAUSED:
                actors.requeue(run.controller, trial)
        run.paused_on_notice.discard(trial.trial_id)

    def step(self) -> None:
        run, now = self._run, time.monotonic()
        if self._signal is not None:
            self._wind_down(*self._signal)
        elif self._briefs and now - self._polled_at >= _POLL_SECONDS:
            self._polled_at = now
            for trial in actors.on_draining_nodes(run.controller):
                if trial in self._briefs and trial.trial_id not in run.noticed:
                    logger.info(f"A node of trial {trial.trial_id} is about to go. The trial moves at its next save.")
                    self._notify(trial, "its node was drained")

    def close(self) -> None:
        for trial in self._briefs:
            _clear(trial)
        for number, handler in self._replaced.items():
            if signal.getsignal(number) == self._on_signal:
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _wind_down(self, name: str, deadline: float) -> None:
        run = self._run
        if not run.winding_down:
            run.winding_down = True
            logger.warning(f"{name}: waiting up to {self._wait_seconds:g} s for {len(self._briefs)} trials to save.")
            for trial in list(self._briefs):
                self._notify(trial, f"the driver got {name}")
        if run.noticed and time.monotonic() < deadline:
            return
        for trial_id in run.noticed:
            logger.warning(f"Trial {trial_id} did not save in time, and will resume from its newest checkpoint.")
        if self._briefs or actors.holders(run.controller):
            actors.kill_all(run.controller)
        run.interrupt()

    def _notify(self, trial: Trial, why: str) -> None:
        self._run.noticed[trial.trial_id] = why
        self._post(trial, replace(self._briefs[trial], notice=True))

    def _post(self, trial: Trial, brief: Brief) -> None:
        self._briefs[trial] = brief
        if trials.is_function(trial):
            channel.post(trials.folder_of(trial), brief)

    def _on_signal(self, number: int, frame: Any) -> None:
        """A second signal does what it would do without raytrack."""
        if self._signal is not None or not self._run.is_running():
            signal.signal(number, self._replaced[number] or signal.SIG_DFL)
            return signal.raise_signal(number)
        self._signal = signal.Signals(number).name, time.monotonic() + self._wait_seconds
        exit_with = _Exit(128 + number) if number == signal.SIGTERM else None
        try:
            if number in _users_handlers:
                _users_handlers[number](number, frame)
        except SystemExit as exiting:
            exit_with = _Exit(exiting.code)
        finally:
            if exit_with is not None:
                actors.add_last_callback(self._run.controller, exit_with)
