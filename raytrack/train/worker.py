"""The worker's side of ``as_trainable``."""

import socket
import threading
from collections import deque
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from typing import Any

import ray
from ray.train import Checkpoint

from raytrack import _ranks
from raytrack._ray import channel, train_api, workers
from raytrack._ray.channel import Note
from raytrack.engine.rows import checkpoint_name
from raytrack.session import destinations
from raytrack.session.backlog import send_held_reports
from raytrack.store.folder import Folder
from raytrack.train import rays_report
from raytrack.train.report_queue import WINDOW


class _TrialEnded(BaseException):
    """Unwinds the user's loop, past its ``except Exception``, when Tune stops or pauses the trial."""


def run(loop: Callable[[], Any], queue: Any, trial: workers.TrialContext, timeout: float) -> None:
    if (
        trial.brief
        and not trial.folder.is_bucket
        and not trial.folder.filesystem.get_file_info(trial.brief.claim).is_file
    ):
        raise channel.not_shared(trial.folder, f"A worker on {socket.gethostname()}")
    worker = destinations.worker = Worker(queue, trial, timeout)
    train_api.redirect(rays_report.report, worker.checkpoint)
    with suppress(_TrialEnded):
        try:
            loop()
            send_held_reports()
        finally:
            if worker.attempt is not None:
                worker.attempt.saves.wait()
        worker.finish()


class Worker:
    """Where ``session.report`` sends. Only a report with a checkpoint waits for Tune."""

    has_ranks = True

    def __init__(self, queue: Any, trial: workers.TrialContext, timeout: float) -> None:
        self.plan, self.folder, self.brief = trial.plan, trial.folder, trial.brief
        self.leads = ray.train.get_context().get_world_rank() == 0
        self.loop_thread = threading.current_thread()
        self.attempt: Any = None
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

    def next_folder(self) -> Folder:
        # Nothing is uploaded for a trial that an earlier report has already stopped.
        self._wait_for_tune()
        self._trial.last_index += 1
        return self.folder / checkpoint_name(self._trial.last_index)

    def stored(self, folder: Folder) -> None:
        self._trial.checkpoint = Checkpoint(folder.path, folder.filesystem)

    def deliver(self, metrics: dict[str, Any], note: Note | None) -> None:
        if self.leads:
            self._answers.append(self._queue.put.remote(self._sent, (metrics, note)).future())
        self._sent += 1
        if note and note.name:
            self._wait_for_tune()

    def finish(self) -> None:
        if self._answers:
            self._answers[-1].result()
        # A rank that still reports hears of it here at once. One that is only slow to end is no fault.
        if ranks := self.connect():
            with suppress(_ranks.RanksApart):
                ranks.exchange(None)

    def _wait_for_tune(self) -> None:
        """Tune may keep a trial at a rung for longer than the ranks wait for each other, so they meet meanwhile."""
        answers: list[Any] = [None]
        while None in answers:
            pending = futures.wait(list(self._answers)[-1:], min(5.0, self._timeout / 2)).not_done
            answers = _ranks.gather(
                self.connect(), None if pending else not self._answers or self._answers[-1].result()
            )
        self._answers.clear()
        if not all(answers):
            raise _TrialEnded
