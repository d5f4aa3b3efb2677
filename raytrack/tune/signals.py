"""End the sweep in good order when the driver is told to end. ``Tracker`` calls ``Signals`` at each of Tune's steps.

The first signal has every trial save and pause. Then the process exits after a SIGTERM, and the sweep's call returns
after Ctrl-C or a SIGUSR1, as it does in stock Ray. A second signal does not wait.
"""

import logging
import os
import signal
import threading
import time
from dataclasses import dataclass
from types import FrameType
from typing import Any, NoReturn

from ray.tune import Callback
from ray.tune.experiment import Trial

from raytrack._log import logger
from raytrack._ray import processes
from raytrack.engine.attempt import Attempt, Phase
from raytrack.engine.mailbox import Note
from raytrack.policy.stop_rule import Decision
from raytrack.tune.run import TuneRun

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGINT") if hasattr(signal, name)]
_EXIT_SECONDS = 6.0  # Of the grace period, for Ray's last snapshot and the process's exit.
# ``timeout`` and ``uv run`` pass a signal on that the whole group also gets, so it comes twice.
_ECHO_SECONDS = 1.0
_CTRL_C_ECHO_SECONDS = 0.1
_LEAVE_SECONDS = 2.0  # After a second Ctrl-C, for Tune's step to end.
_users_handlers: dict[int, Any] = {}


def exit_on_ctrl_c() -> None:
    """Make Ctrl-C end this process with status 130, once trials have saved. Call it before making the callback."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, _exit_with_signal)


def _exit_with_signal(number: int, frame: FrameType | None) -> NoReturn:
    raise SystemExit(128 + number)


def note_users_handlers() -> None:
    """Prepare for signals. It is also called as the callback is made, as Ray may then start and replace handlers."""
    processes.start_apart()
    for number in _SIGNALS:
        handler = signal.getsignal(number)
        package = str(getattr(handler, "__module__", "")).partition(".")[0]
        if not callable(handler) or handler is signal.default_int_handler:
            _users_handlers.pop(number, None)
        elif handler is _exit_with_signal or package not in ("ray", "raytrack"):
            _users_handlers[number] = handler


class _Exit(Callback):
    """Last in line, so that every other callback gets its ``on_experiment_end``."""

    def __init__(self, code: object) -> None:
        self._code = code

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        raise SystemExit(self._code)


def _is_no_complaint(record: logging.LogRecord) -> bool:
    """Ray logs the trials of an interrupted sweep as an error, though they only wait for its resume."""
    return not str(record.msg).startswith("Trials did not complete")


@dataclass
class Ending:
    name: str
    since: float
    deadline: float  # When the sweep stops waiting for saves.
    number: int | None = None  # None for a notice.
    hurried: bool = False  # By a second Ctrl-C.


class Signals:
    def __init__(self, run: TuneRun, grace_seconds: float) -> None:
        self._run = run
        self._wait_seconds = max(grace_seconds / 2, grace_seconds - _EXIT_SECONDS)
        self.came: Ending | None = None
        self._only_logging: set[str] = set()  # The trials whose loops have shown no sign that they ever save.
        self._replaced: dict[int, Any] = {}
        self._insisting = threading.Timer(_LEAVE_SECONDS, os.kill, (os.getpid(), signal.SIGINT))
        self._insisting.daemon = True
        logging.getLogger("ray.tune.tune").removeFilter(_is_no_complaint)
        if threading.current_thread() is threading.main_thread():
            self._install()

    def reported(self, trial_id: str, note: Note) -> None:
        if note.may_save:
            self._only_logging.discard(trial_id)
        else:
            self._only_logging.add(trial_id)

    def step(self) -> None:
        """Wind the sweep down if a signal has come. After a second Ctrl-C it raises, past Ray's own slow ending."""
        ending = self.came
        driver = self._run.driver
        if ending is None or self._run.interruption.is_set():
            return
        if not driver.winding_down:
            self._announce(ending)
            driver.wind_down(f"the driver got {ending.name}")
        awaited = [trial_id for trial_id, attempt in driver.attempts.items() if self._is_awaited(trial_id, attempt)]
        if awaited and time.monotonic() < ending.deadline and not ending.hurried:
            return
        for trial_id in awaited:
            logger.warning(f"Trial {trial_id} did not save in time, and will resume from its newest checkpoint.")
        self._end_attempts(ending)
        logging.getLogger("ray.tune.tune").addFilter(_is_no_complaint)
        self._run.interruption.set()
        if ending.hurried:
            self._leave(None)

    def end_as_on_sigterm(self, name: str, seconds: float) -> None:
        if self.came is None:
            self._wait_seconds = min(self._wait_seconds, max(seconds / 2, seconds - _EXIT_SECONDS))
            now = time.monotonic()
            self.came = Ending(name, now, now + self._wait_seconds)
            self._run.controller.callbacks.append(_Exit(128 + signal.SIGTERM))

    def close(self) -> None:
        self._insisting.cancel()
        for number, handler in self._replaced.items():
            if signal.getsignal(number) == self._on_signal:
                signal.signal(number, handler)

    def _install(self) -> None:
        note_users_handlers()
        for number in _SIGNALS:
            if number == signal.SIGINT and int(os.environ.get("TUNE_DISABLE_SIGINT_HANDLER", "0")):
                continue
            self._replaced[number] = signal.signal(number, self._on_signal) or signal.SIG_DFL
        if signal.SIGINT in self._replaced:
            # Ray's own handler would swallow a Ctrl-C, and Ray never takes it away.
            self._replaced[signal.SIGINT] = _users_handlers.get(signal.SIGINT, signal.default_int_handler)

    def _announce(self, ending: Ending) -> None:
        count = len(self._run.driver.attempts)
        message = f"{ending.name}: waiting up to {self._wait_seconds:g} s for {count} trials to save."
        if ending.number == signal.SIGINT:
            message += " Press Ctrl-C again to leave at once."
        logger.warning(message)

    def _is_awaited(self, trial_id: str, attempt: Attempt) -> bool:
        if not attempt.notice:
            return False
        return attempt.has_saved or trial_id not in self._only_logging

    def _end_attempts(self, ending: Ending) -> None:
        """Kill the trials that still run. The journal says why, so that the bill does not take it for a crash."""
        driver = self._run.driver
        for trial_id, attempt in driver.attempts.items():
            if attempt.phase not in (Phase.MOVING, Phase.MOVED):  # The driver has journalled those.
                tracked = driver.trials[trial_id]
                reason = f"the driver got {ending.name}, and ended the trial without a new checkpoint"
                driver.decide(tracked, Decision("pause", "notice", reason), tracked.last)
        if self._run.controller.holders():
            self._run.controller.kill_all()

    def _leave(self, frame: FrameType | None) -> NoReturn:
        self._insisting.cancel()
        if signal.SIGINT in _users_handlers:
            _users_handlers[signal.SIGINT](signal.SIGINT, frame)
        raise KeyboardInterrupt

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if not self._run.is_running():
            self._pass_on(number)
        elif self.came is None:
            self._on_first(number, frame)
        elif not self._is_echo(self.came, number):
            self._on_second(self.came, number, frame)

    def _is_echo(self, ending: Ending, number: int) -> bool:
        seconds = time.monotonic() - ending.since
        if number != ending.number:
            return False
        if number == signal.SIGINT:
            return seconds < _CTRL_C_ECHO_SECONDS
        return seconds < _ECHO_SECONDS

    def _on_first(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        self.came = Ending(signal.Signals(number).name, now, now + self._wait_seconds, number)
        exit_with = None
        if number == signal.SIGTERM:
            exit_with = _Exit(128 + number)
        try:
            if number in _users_handlers:
                _users_handlers[number](number, frame)
        except SystemExit as exiting:
            exit_with = _Exit(exiting.code)
        except KeyboardInterrupt:
            pass  # It asks for what is already under way.
        finally:
            if exit_with is not None:
                self._run.controller.callbacks.append(exit_with)

    def _on_second(self, ending: Ending, number: int, frame: FrameType | None) -> None:
        if number != signal.SIGINT:
            self._pass_on(number)
        elif ending.hurried or self._run.interruption.is_set():
            self._leave(frame)
        else:
            # The next step kills the trials, which is not safe from a handler. If that step is stuck, a third comes.
            ending.hurried = True
            self._insisting.start()

    def _pass_on(self, number: int) -> None:
        """Do what the signal would do without raytrack."""
        signal.signal(number, self._replaced[number])
        signal.raise_signal(number)
