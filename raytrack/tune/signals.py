"""End the sweep in good order when the driver is told to end."""

import signal
import threading
import time
from typing import Any

from ray.tune import Callback
from ray.tune.experiment import Trial

from raytrack._log import logger
from raytrack.tune.run import TuneRun

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]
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


class _Exit(Callback):
    """Last in line, so that every other callback gets its ``on_experiment_end``."""

    def __init__(self, code: object) -> None:
        self._code = code

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        raise SystemExit(self._code)


class Signals:
    def __init__(self, run: TuneRun, grace_seconds: float) -> None:
        self._run = run
        self._wait_seconds = max(grace_seconds / 2, grace_seconds - _EXIT_SECONDS)
        self.came: tuple[str, float] | None = None  # Its name, and when the sweep stops waiting for saves.
        self._replaced: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():
            note_users_handlers()
            self._replaced = {number: signal.signal(number, self._on_signal) for number in _SIGNALS}

    def step(self) -> None:
        if self.came is None:
            return
        (name, deadline), driver = self.came, self._run.driver
        if not driver.winding_down:
            logger.warning(f"{name}: waiting up to {self._wait_seconds:g} s for {len(driver.attempts)} trials to save.")
            driver.wind_down(f"the driver got {name}")
        unsaved = [key for key, attempt in driver.attempts.items() if attempt.notice]
        if unsaved and time.monotonic() < deadline:
            return
        for key in unsaved:
            logger.warning(f"Trial {key} did not save in time, and will resume from its newest checkpoint.")
        if self._run.controller.holders():
            self._run.controller.kill_all()
        self._run.interruption.set()

    def end_as_on_sigterm(self, name: str, seconds: float) -> None:
        if self.came is None:
            self._wait_seconds = min(self._wait_seconds, max(seconds / 2, seconds - _EXIT_SECONDS))
            self.came = name, time.monotonic() + self._wait_seconds
            self._run.controller.callbacks.append(_Exit(128 + signal.SIGTERM))

    def close(self) -> None:
        for number, handler in self._replaced.items():
            if signal.getsignal(number) == self._on_signal:
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _on_signal(self, number: int, frame: Any) -> None:
        """A second signal does what it would do without raytrack."""
        if self.came is not None or not self._run.is_running():
            signal.signal(number, self._replaced[number] or signal.SIG_DFL)
            return signal.raise_signal(number)
        self.came = signal.Signals(number).name, time.monotonic() + self._wait_seconds
        exit_with = _Exit(128 + number) if number == signal.SIGTERM else None
        try:
            if number in _users_handlers:
                _users_handlers[number](number, frame)
        except SystemExit as exiting:
            exit_with = _Exit(exiting.code)
        finally:
            if exit_with is not None:
                self._run.controller.callbacks.append(exit_with)
