"""Ray's own sessions, in which a training loop runs: a Tune function's, and a plain trainer's."""

import os
import threading
from collections.abc import Callable
from typing import Any

import ray.train
from ray.tune import Checkpoint
from ray.tune.result import RESULT_DUPLICATE

from raytrack import _ray
from raytrack._ray.post import NOTE
from raytrack._ray.trials import PLAN
from raytrack.engine.mailbox import Note
from raytrack.store.folder import Folder

_ray.require("session.report")

from ray.train._internal.session import _TrainingResult, get_session  # noqa: E402

_OURS = "raytrack"


class TuneFunction:
    """A Tune function's session, for one attempt.

    A reused actor keeps its session for the next trial, so this holds on to the parts that are this attempt's.
    """

    def __init__(self, session: Any) -> None:
        self._session = session
        self._storage = session.storage
        self._results = session.result_queue
        self._answers = session.continue_lock
        self._stop = session.stop_event
        self._checkpoint = session.loaded_checkpoint
        self.thread: threading.Thread = session.training_thread
        self.plan = getattr(self._storage, PLAN, None)
        self.folder = Folder(self._storage.storage_filesystem, self._storage.trial_fs_path)

    @property
    def _is_current(self) -> bool:
        return self._session.training_thread is self.thread

    def checkpoint(self) -> Any:
        if self._is_current:
            return self._session.loaded_checkpoint
        return self._checkpoint

    def reserve(self) -> str:
        self._storage.current_checkpoint_index += 1
        return str(self._storage.checkpoint_dir_name)

    def stored(self, name: str) -> None:
        self._checkpoint = Checkpoint((self.folder / name).path, self.folder.filesystem)
        if self._is_current:
            self._session.loaded_checkpoint = self._checkpoint

    def send(self, metrics: dict[str, Any], note: Note | None, stored: str | None) -> None:
        """The first half of ``tune.report``, for a checkpoint that is ``stored`` in the trial's folder already."""
        metrics = self._session._auto_fill_metrics(metrics) | {"checkpoint_dir_name": stored}
        checkpoint = None
        if stored:
            checkpoint = Checkpoint((self.folder / stored).path, self.folder.filesystem)
        self._storage.persist_artifacts(force=bool(stored) and self._storage.sync_config.sync_artifacts_on_checkpoint)
        if note:
            metrics[NOTE] = note
        self._results.put(_TrainingResult(checkpoint, metrics))

    def answer(self, timeout: float | None) -> bool | None:
        """The second half: whether the trial goes on, or ``None`` if Tune has not said so in time."""
        if not self._answers.acquire(timeout=timeout):
            return None
        ended = self._stop.is_set()
        self._stop.clear()
        return not ended

    def keep(
        self, loop: Any, before_any: Callable[[], None], before_last: Callable[[], None], at_end: Callable[[], None]
    ) -> None:
        """Ray has no hook for a function's end. But it then puts a last result, or the error, on a queue, from the
        function's thread. So the queues are wrapped, as the scheduler is in the driver.

        ``before_last`` is also called before a checkpoint that ``tune.report`` sends, which Tune may stop on.
        """

        def before_result(result: _TrainingResult) -> None:
            before_any()
            if result.checkpoint or RESULT_DUPLICATE in result.metrics:
                before_last()
            if RESULT_DUPLICATE in result.metrics:
                at_end()

        def before_error(error: Any) -> None:
            before_last()
            at_end()

        # Ray fails the next trial of a reused actor unless this thread ends within 2 s, and it may be in a step.
        os.environ.setdefault("TUNE_FUNCTION_THREAD_TIMEOUT_S", "3600")
        thread: Any = self.thread
        setattr(thread, _OURS, loop)
        self._session.result_queue = _Watched(self._results, before_result)
        thread._error_queue = _Watched(thread._error_queue, before_error)


class _Watched:
    def __init__(self, queue: Any, first: Callable[[Any], None]) -> None:
        self._queue = queue
        self._first = first

    def put(self, item: Any, **options: Any) -> None:
        self._first(item)
        self._queue.put(item, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)


class TrainV1:
    def __init__(self, session: Any) -> None:
        self._session = session
        self.plan = getattr(session.storage, PLAN, None)

    def checkpoint(self) -> Any:
        return self._session.loaded_checkpoint

    def send(self, metrics: dict[str, Any], checkpoint: Any) -> None:
        self._session.report(metrics, checkpoint=checkpoint)


class TrainV2:
    """Here ``ray.tune.report`` and ``ray.air.session.report`` drop the metrics."""

    plan = None

    def __init__(self, context: Any) -> None:
        self._context = context

    def checkpoint(self) -> Any:
        return self._context.get_checkpoint()

    def send(self, metrics: dict[str, Any], checkpoint: Any) -> None:
        if checkpoint:
            checkpoint = ray.train.Checkpoint(checkpoint.path, checkpoint.filesystem)
        self._context.report(metrics, checkpoint)


def kept_loop() -> Any:
    """What ``keep`` was given. Ray drops the session of a stopped trial, whose loop may have yet to hear of that."""
    loop = getattr(threading.current_thread(), _OURS, None)
    if loop:
        return loop
    session = get_session()
    if not session:
        return None
    return getattr(session.training_thread, _OURS, None)


def current() -> TuneFunction | TrainV1 | TrainV2 | None:
    """Return the session of Ray's that this process is in, if any."""
    session = get_session()
    if session is not None:
        if session.world_rank is None:
            return TuneFunction(session)
        return TrainV1(session)
    try:
        from ray.train.v2._internal.execution.context import get_train_context

        return TrainV2(get_train_context())
    except ImportError:
        _ray.has("reports to a plain Ray trainer")
    except RuntimeError:
        pass
    return None


def end_function() -> None:
    """Make the report by which Tune knows that a function has returned."""
    get_session().report({RESULT_DUPLICATE: True})
