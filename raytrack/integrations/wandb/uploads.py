"""Log checkpoints as artifacts, one at a time and on a thread of their own. ``Runs`` uses it."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

import wandb

from raytrack.integrations.wandb import client
from raytrack.integrations.wandb.open_run import OpenRun
from raytrack.integrations.wandb.rows import artifact_name
from raytrack.integrations.wandb.threads import Call, CallQueue

Release = Callable[[], object]  # Called once W&B has no more need of a checkpoint's files, perhaps twice.


def nothing_to_release() -> None:
    """Stand in for the release of a checkpoint that nothing would delete."""


def name_of(checkpoint: Any) -> str:
    return str(checkpoint.path.rpartition("/")[2])


class Uploader:
    def __init__(self, guarded: Callable[[Call], None]) -> None:
        self._guarded = guarded
        self._calls: CallQueue | None = None  # Most sweeps upload nothing, and need no thread for it.
        self.is_copying = False  # A checkpoint, to the driver's disk.

    def add(self, open_run: OpenRun, checkpoint: Any, release: Release) -> None:
        """Queue a checkpoint, unless the run has it already."""
        if open_run.record and name_of(checkpoint) in open_run.record.uploaded:
            release()
            return
        outcome: Future[None] = Future()
        open_run.uploads.append(outcome)
        if self._calls is None:
            self._calls = CallQueue(self._guarded)
        self._calls.put(partial(self._upload, open_run, checkpoint, release, outcome))

    def close(self) -> None:
        if self._calls is not None:
            self._calls.close()

    def _upload(self, open_run: OpenRun, checkpoint: Any, release: Release, outcome: Future[None]) -> None:
        try:
            artifact = wandb.Artifact(artifact_name(open_run.subject.name, open_run.run.id), type="model")
            self._copy(checkpoint, artifact)
            release()
            open_run.run.log_artifact(artifact)
            if open_run.record:  # One at a time, as each has a copy on the driver's disk until it has gone.
                client.wait_until_stored(artifact)
                open_run.record.uploaded.append(name_of(checkpoint))
                open_run.record.store()
            outcome.set_result(None)
        except BaseException as error:
            release()
            outcome.set_exception(error)
            raise

    def _copy(self, checkpoint: Any, artifact: Any) -> None:
        self.is_copying = True
        try:
            with checkpoint.as_directory() as folder:
                artifact.add_dir(folder, skip_cache=True)  # The cache would keep every checkpoint on this disk.
        finally:
            self.is_copying = False
