"""Where a training loop is running, and how it reports from there."""

import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import ray.train
from ray.train._internal.session import _TrainingResult, get_session
from ray.train.v2._internal.execution.context import get_train_context
from ray.tune import Checkpoint
from ray.tune.result import RESULT_DUPLICATE

from raytrack._ray import channel
from raytrack._ray.channel import NOTE, Brief, Note
from raytrack._ray.trials import PLAN
from raytrack.store.folder import Folder

_OURS = "raytrack"
# A loop that goes on without Tune's answer hears of a stop one step late. Past this, that costs more than the wait.
_QUICK_STEP_SECONDS = 3.0


class FunctionDestination:
    """A Tune function. There is one for each attempt."""

    has_ranks = False
    leads = True

    def __init__(self, session: Any) -> None:
        self._session = session
        storage = session.storage
        self.plan = getattr(storage, PLAN, None)
        self.folder = Folder(storage.storage_filesystem, storage.trial_fs_path)
        self.brief: Brief | None = channel.read(self.folder)
        self.loop_thread: threading.Thread = session.training_thread
        self.attempt: Any = None
        self.handle: Any = None
        self._one_at_a_time = threading.RLock()  # A handle's reports come on another thread.
        self._ended = self._unanswered = False
        self._reported_at = time.monotonic()
        self._saved_steps = {self.brief.global_step} if self.brief else set()
        self._late_reports = 0

    def checkpoint(self) -> Any:
        return self._session.loaded_checkpoint

    def next_folder(self) -> Folder:
        storage = self._session.storage
        with self._one_at_a_time:
            self.wait_for_tune()
            storage._update_checkpoint_index({})
            return self.folder / storage.checkpoint_dir_name

    def stored(self, folder: Folder) -> None:
        self._session.loaded_checkpoint = Checkpoint(folder.path, folder.filesystem)

    def deliver(self, metrics: dict[str, Any], note: Note | None) -> None:
        """As ``tune.report``, but for a checkpoint that is in the trial's folder already, or on its way there.

        A loop's quick step without a checkpoint leaves ``wait_for_tune`` to the caller, or else to the next report.
        """
        with self._one_at_a_time:
            self.wait_for_tune()
            if note and self.brief and note.step is not None:
                if note.name:
                    self._saved_steps.add(note.step)
                elif note.step in self._saved_steps:
                    channel.post(channel.late_report(self.folder, self._late_reports), (note.step, metrics))
                    self._late_reports += 1
                    return
            self._send(metrics, note)
            quick = time.monotonic() - self._reported_at < _QUICK_STEP_SECONDS
            if not (quick and self.attempt and threading.current_thread() is self.loop_thread) or (note and note.name):
                self.wait_for_tune()
            self._reported_at = time.monotonic()

    def wait_for_tune(self) -> None:
        """The second half of Ray's report: return if the trial goes on, else end the thread."""
        with self._one_at_a_time:
            if self._unanswered:
                self._session.continue_lock.acquire()
                self._unanswered, self._ended = False, self._session.stop_event.is_set()
                self._session.stop_event.clear()
            if self._ended:
                sys.exit(0)

    def own(self, group: Any) -> None:
        where = channel.groups(self.folder)
        channel.post(where, [*channel.read(where), group])

    def _send(self, metrics: dict[str, Any], note: Note | None) -> None:
        session, checkpoint = self._session, None
        metrics = session._auto_fill_metrics(metrics)
        metrics["checkpoint_dir_name"] = note.name if note and note.manifest else None
        if note and note.name and note.manifest:
            checkpoint = Checkpoint((self.folder / note.name).path, self.folder.filesystem)
        if note and self.brief:
            metrics[NOTE] = note
        session.storage.persist_artifacts(
            force=bool(checkpoint) and session.storage.sync_config.sync_artifacts_on_checkpoint
        )
        session.loaded_checkpoint = checkpoint or session.loaded_checkpoint
        session.result_queue.put(_TrainingResult(checkpoint, metrics), block=True)
        self._unanswered = True

    def watch_results(self, before_any: Callable[[], None], before_last: Callable[[], None]) -> None:
        """Ray has no hook for a function's end. But it then puts a last result, or the error, on a queue, from the
        function's thread. So the queues are wrapped, as the scheduler is in the driver.

        ``before_last`` is also called before a checkpoint that ``tune.report`` sends, which Tune may stop on.
        """

        def before_result(result: _TrainingResult) -> None:
            before_any()
            if result.checkpoint or RESULT_DUPLICATE in result.metrics:
                before_last()
            self.wait_for_tune()

        # Ray fails the next trial of a reused actor unless this thread ends within 2 s, and it may be in a step.
        os.environ.setdefault("TUNE_FUNCTION_THREAD_TIMEOUT_S", "3600")
        setattr(self.loop_thread, _OURS, self)
        self._session.result_queue = _Watched(self._session.result_queue, before_result)
        thread = self._session.training_thread
        thread._error_queue = _Watched(thread._error_queue, lambda error: before_last())


class _Watched:
    def __init__(self, queue: Any, first: Callable[[Any], None]) -> None:
        self._queue, self._first = queue, first

    def put(self, item: Any, **options: Any) -> None:
        self._first(item)
        self._queue.put(item, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)


class TrainV1Destination:
    has_ranks = True

    def __init__(self, session: Any) -> None:
        self._session = session
        self.plan = getattr(session.storage, PLAN, None)

    def checkpoint(self) -> Any:
        return self._session.loaded_checkpoint

    def send(self, metrics: dict[str, Any], checkpoint: Any) -> None:
        self._session.report(metrics, checkpoint=checkpoint)


class TrainV2Destination:
    """Here ``ray.tune.report`` and ``ray.air.session.report`` drop the metrics."""

    has_ranks = True
    plan = None

    def __init__(self, context: Any) -> None:
        self._context = context

    def checkpoint(self) -> Any:
        return self._context.get_checkpoint()

    def send(self, metrics: dict[str, Any], checkpoint: Any) -> None:
        if checkpoint is not None:
            checkpoint = ray.train.Checkpoint(checkpoint.path, checkpoint.filesystem)
        self._context.report(metrics, checkpoint)


def destination() -> FunctionDestination | TrainV1Destination | TrainV2Destination | None:
    if (own := getattr(threading.current_thread(), _OURS, None)) is not None:
        return own  # Ray drops the session of a stopped trial, whose loop may have yet to hear of that.
    if (session := get_session()) is None:
        try:
            return TrainV2Destination(get_train_context())
        except RuntimeError:
            return None
    if session.world_rank is not None:
        return TrainV1Destination(session)
    if session.get_state(_OURS) is None:  # Ray clears this when it reuses the actor.
        session.set_state(_OURS, FunctionDestination(session))
    return session.get_state(_OURS)


def local_checkpoint(path: Any) -> Any:
    return Checkpoint.from_directory(path)
