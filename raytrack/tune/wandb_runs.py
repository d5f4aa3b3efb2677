"""Every call to W&B, kept off the driver's thread."""

import atexit
import queue
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import wandb
from pyarrow.fs import LocalFileSystem, copy_files

from raytrack._log import Once, logger
from raytrack.engine.rows import GLOBAL_STEP
from raytrack.store.folder import Folder

STEP = "training_iteration"
_MOST_QUEUED = 50_000


@dataclass
class _Open:
    run: Any
    folder: Folder
    config: dict[str, Any] = field(default_factory=dict)
    has_global_step: bool = False


class Runs:
    """One thread works through the calls in order. A run's finish, which waits for uploads, gets its own."""

    def __init__(self, options: dict[str, Any], image_kwargs: dict[str, Any], video_kwargs: dict[str, Any]) -> None:
        self._options = options
        self._image = partial(wandb.Image, **image_kwargs)
        self._video = partial(wandb.Video, **video_kwargs)
        # Outside Ray's staging folder, whose sync would copy files that are still being written.
        self._scratch = None if "dir" in options else tempfile.mkdtemp(prefix="raytrack-wandb-")
        self._open: dict[str, _Open] = {}
        self._queue: queue.Queue[Callable[[], None] | None] = queue.Queue()
        self._finishing: list[threading.Thread] = []
        self._faults = self._exiting = False
        self._once = Once()
        self._thread = threading.Thread(target=self._work, name="raytrack-wandb", daemon=True)
        self._thread.start()

    def open(self, trial_id: str, folder: Folder, init: dict[str, Any], earlier: Callable[[], list[Any]]) -> None:
        """``earlier`` gives the rows of past sessions, for an offline run whose file a crash has lost."""
        self._queue.put(partial(self._init, trial_id, folder, init, earlier))

    def log(self, trial_id: str, row: dict[str, Any], config: dict[str, Any]) -> None:
        if self._queue.qsize() < _MOST_QUEUED:
            self._queue.put(partial(self._log, trial_id, row, config))
        else:
            self._once.warn("full", f"W&B is {_MOST_QUEUED:,} rows behind, and misses the rows until it catches up.")

    def upload(self, trial_id: str, checkpoint: Any, name: str) -> None:
        self._queue.put(partial(self._upload, trial_id, checkpoint, name))

    def close(self, trial_id: str, summary: dict[str, Any], failed: bool) -> None:
        self._queue.put(partial(self._close, trial_id, summary, failed))

    def join(self, deadline: Callable[[], float]) -> None:
        """Wait for all runs to finish, until ``time.monotonic()`` passes the deadline, which may move."""
        self._queue.put(None)
        while self._thread.is_alive() and time.monotonic() < deadline():
            self._thread.join(0.1)
        if self._thread.is_alive():
            where = self._scratch or self._options["dir"]
            logger.warning(f"W&B has not finished in time. What it has is in {where}, for `wandb sync`.")
            atexit.register(self._end_service)
        elif self._scratch and not self._faults:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _end_service(self) -> None:
        """W&B's own exit handler, which would run next, waits for ever on a run that is still connecting."""
        connection = wandb.sdk.wandb_setup.singleton()._connection
        # A run of the user's own, or a service that another process started, is not ours to cut short.
        if self._thread.is_alive() and wandb.run is None and connection and connection._proc and connection._cleanup:
            self._exiting = True
            connection._cleanup()
            connection._proc._process.kill()

    def _work(self) -> None:
        for call in iter(self._queue.get, None):
            self._guarded(call)
        for thread in self._finishing:
            thread.join()

    def _guarded(self, call: Callable[[], None]) -> None:
        try:
            if not self._exiting:
                call()
        except Exception as error:
            self._faults = True
            self._once.warn(type(error), f"W&B failed, and the sweep goes on: {type(error).__name__}: {error}")

    def _init(self, trial_id: str, folder: Folder, init: dict[str, Any], earlier: Callable[[], list[Any]]) -> None:
        options: dict[str, Any] = {"dir": self._scratch, "reinit": "create_new", **init, **self._options}
        mode = options.get("mode") or options["settings"].get("mode") or wandb.setup().settings.mode
        offline = mode in ("offline", "dryrun")
        if not offline:
            options.setdefault("resume", "allow")
        run = wandb.init(**options)
        # W&B drops a row whose own step goes backwards. A step metric takes rollbacks and late scores.
        run.define_metric(STEP, hidden=True)
        run.define_metric("*", step_metric=STEP)
        self._open[trial_id] = _Open(run, folder)
        if offline and not (folder / "wandb").folders():
            for row in earlier():
                self._log(trial_id, row, {})

    def _log(self, trial_id: str, row: dict[str, Any], config: dict[str, Any]) -> None:
        if (entry := self._open.get(trial_id)) is None:
            return
        if changed := {key: value for key, value in config.items() if entry.config.get(key) != repr(value)}:
            entry.config |= {key: repr(value) for key, value in changed.items()}
            entry.run.config.update({key: self._value(value) for key, value in changed.items()}, allow_val_change=True)
        if GLOBAL_STEP in row and not entry.has_global_step:
            entry.has_global_step = True
            entry.run.define_metric("*", step_metric=GLOBAL_STEP)
        if row:
            entry.run.log({name: self._value(value) for name, value in row.items()})

    def _value(self, value: Any) -> Any:
        if isinstance(value, float | int | str | None | wandb.sdk.data_types.base_types.wb_value.WBValue):
            return value
        if isinstance(value, np.ndarray) and 3 <= value.ndim <= 5:
            make = self._video if value.ndim == 5 else self._image
            media = [make(one) for one in ([value] if value.ndim == 3 else value)]
            return media if len(media) > 1 else media[0]
        if isinstance(value, dict):
            return {str(key): self._value(item) for key, item in value.items()}
        if isinstance(value, list | tuple | set):
            return [self._value(item) for item in value]
        return self._value(value.tolist()) if hasattr(value, "tolist") else str(value)

    def _upload(self, trial_id: str, checkpoint: Any, name: str) -> None:
        if (entry := self._open.get(trial_id)) is not None:
            artifact = wandb.Artifact(name, type="model")
            with checkpoint.as_directory() as folder:
                artifact.add_dir(folder)
            entry.run.log_artifact(artifact)

    def _close(self, trial_id: str, summary: dict[str, Any], failed: bool) -> None:
        if (entry := self._open.pop(trial_id, None)) is not None:
            thread = threading.Thread(target=self._guarded, args=[partial(self._finish, entry, summary, failed)])
            thread.daemon = True
            thread.start()
            self._finishing = [*filter(threading.Thread.is_alive, self._finishing), thread]

    def _finish(self, entry: _Open, summary: dict[str, Any], failed: bool) -> None:
        files, offline = Path(entry.run.dir).parent, entry.run.offline
        entry.run.summary.update(summary)
        entry.run.finish(exit_code=int(failed))
        if offline:
            target = entry.folder / "wandb" / files.name
            target.create()
            copy_files(str(files), target.path, LocalFileSystem(), target.filesystem, use_threads=False)
