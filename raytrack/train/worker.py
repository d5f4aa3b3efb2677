"""The worker's side of ``as_trainable``."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray
from ray.train import Checkpoint

from raytrack import _ranks, session
from raytrack._ray import workers
from raytrack.store.trial_log import checkpoint_name
from raytrack.train.report_queue import WINDOW


class _TrialEnded(BaseException):
    """Unwinds the user's loop, past its ``except Exception``, when Tune stops or pauses the trial."""


def run(loop: Callable[[], Any], queue: Any, trial: workers.TrialContext, timeout: float) -> None:
    worker = session._worker = Worker(queue, trial, timeout)
    with suppress(_TrialEnded):
        loop()
        worker.finish()


class Worker:
    """Where ``session.report`` sends. Only a report with a checkpoint waits for Tune."""

    has_ranks = True

    def __init__(self, queue: Any, trial: workers.TrialContext, timeout: float) -> None:
        self.plan = trial.plan
        self.leads = ray.train.get_context().get_world_rank() == 0
        self._queue = queue
        self._trial = trial
        self._timeout = timeout
        self._sent = 0
        self._answers: deque[Any] = deque()

    def checkpoint(self) -> Any:
        return self._trial.checkpoint

    def connect(self, timeout: float | None = None) -> _ranks.Ranks | None:
        self._timeout = timeout or self._timeout
        return _ranks.current(self._timeout)

    def told_to_stop(self) -> bool:
        """Look at the answers that have come, and wait for one only when the window is full."""
        while self._answers and (len(self._answers) >= WINDOW or self._answers[0].done()):
            if not self._answers.popleft().result():
                return True
        return False

    def check(self, parts: list[Any]) -> None:
        if None in parts:
            raise _ranks.RanksApart(
                f"rank {parts.index(None)} ended its loop after {self._sent} reports, and this rank makes more. "
                "Every rank must report the same number of times."
            )
        if any(part.stopping for part in parts):
            raise _TrialEnded

    def send(self, metrics: dict[str, Any], checkpoint: Any, any_saves: bool) -> None:
        if not any_saves:
            self._put(metrics, False)
            return
        # Nothing is uploaded for a trial that an earlier report has already stopped.
        self._wait_for_tune()
        self._trial.last_index += 1
        folder = self._trial.folder / checkpoint_name(self._trial.last_index)
        if checkpoint is not None:
            workers.upload(checkpoint, folder)
        self._agree(True)
        self._put(metrics, True)
        self._wait_for_tune()
        self._trial.checkpoint = Checkpoint(folder.path, folder.filesystem)

    def finish(self) -> None:
        if self._answers:
            self._answers[-1].result()
        # A rank that still reports hears of it here at once. One that is only slow to end is no fault.
        if ranks := self.connect():
            with suppress(_ranks.RanksApart):
                ranks.exchange(None)

    def _put(self, metrics: dict[str, Any], saved: bool) -> None:
        if self.leads:
            self._answers.append(self._queue.put.remote(self._sent, (metrics, saved)).future())
        self._sent += 1

    def _wait_for_tune(self) -> None:
        goes_on = not self._answers or self._answers[-1].result()
        self._answers.clear()
        self._agree(goes_on)

    def _agree(self, goes_on: bool) -> None:
        ranks = self.connect()
        if not all(ranks.exchange(goes_on) if ranks else [goes_on]):
            raise _TrialEnded
