"""Keep what a Tune function or class, or one of Train's workers, prints in its trial's log.

Ray sends each worker's stdout and stderr to two files on its node, which do not outlast the node. A thread in the
worker copies what is added to them. So the log also has what native code and child processes print.
"""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import psutil
from ray.tune import Trainable
from ray.tune.experiment import Trial

from raytrack._ray import trials
from raytrack._threads import in_background
from raytrack.store.folder import Folder
from raytrack.store.logs import LogCopier, Source

_POLL_SECONDS = 0.1
_LAST_COPY_SECONDS = 20.0
_FOR_RAY = re.compile(r"^:(?:job_id|actor_name|task_name|task_attempt_start|task_attempt_end):.*\n", re.MULTILINE)


def keep_of(trial: Trial) -> None:
    """Have the actor of a trial that is starting keep its output. It gets to this before it trains."""
    if not getattr(trial.get_trainable_cls(), "keeps_its_output", False):
        trial.temporary_state.ray_actor.__ray_call__.remote(_begin_in_actor, trials.folder_of(trial))


@contextmanager
def kept(folder: Folder, source: str) -> Iterator[None]:
    """Keep this worker's output meanwhile, as that of ``source``."""
    _of_this_process().begin(folder, source)
    try:
        yield
    finally:
        _of_this_process().end()


class _WorkersOutput:
    """The output of this process. A reused actor's goes to one trial's log after another."""

    def __init__(self) -> None:
        paths = {file.path for file in psutil.Process().open_files() if file.fd in (1, 2)}
        self._sources = [Source(Path(path)) for path in sorted(paths, reverse=True)]
        self._over = threading.Event()
        self._copied = threading.Event()
        self._copied.set()

    def begin(self, folder: Folder, source: str = "") -> None:
        self.end()
        self._over = threading.Event()
        self._copied = threading.Event()
        copier = LogCopier(folder, self._sources, _without_rays_marks, source)
        in_background(_copy_until, copier, self._over, self._copied)

    def end(self) -> None:
        self._over.set()
        self._copied.wait(_LAST_COPY_SECONDS)


@cache
def _of_this_process() -> _WorkersOutput:
    return _WorkersOutput()


def _begin_in_actor(trainable: Trainable, folder: Folder) -> None:
    """Ray has no hook for an actor's end but the trainable's ``cleanup``, so that is wrapped for the last copy."""
    _of_this_process().begin(folder)

    def cleanup() -> None:
        try:
            type(trainable).cleanup(trainable)
        finally:
            _of_this_process().end()

    trainable.cleanup = cleanup


def _copy_until(copier: LogCopier, over: threading.Event, copied: threading.Event) -> None:
    try:
        while not over.wait(_POLL_SECONDS):
            copier.copy_if_due()
        copier.copy()
    finally:
        copied.set()


def _without_rays_marks(text: str) -> str:
    return _FOR_RAY.sub("", text)
