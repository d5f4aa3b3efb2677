"""All of a sweep's runs in W&B, kept off the driver's thread. ``WandbCallback`` and ``sync`` send through it."""

import atexit
import math
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import wandb
from pyarrow.fs import LocalFileSystem, copy_files

from raytrack._log import Once, logger
from raytrack._threads import in_background
from raytrack.engine.rows import Row
from raytrack.integrations.wandb import client
from raytrack.integrations.wandb.connecting import Connector
from raytrack.integrations.wandb.open_run import OpenRun, Subject
from raytrack.integrations.wandb.records import RunRecord
from raytrack.integrations.wandb.rows import shortened
from raytrack.integrations.wandb.threads import Call, CallQueue
from raytrack.integrations.wandb.uploads import Release, Uploader, nothing_to_release

_MOST_QUEUED = 50_000
_CHECK_SECONDS = 2.0
_OFFLINE_RUNS = "wandb"  # In a trial's folder.
_LATER = "`raytrack sync EXPERIMENT` sends what is missing"


@dataclass(frozen=True)
class _Finishing:
    ended: Future[None]
    run: Any


@dataclass(frozen=True)
class _Progress:
    calls_done: int
    uploaded_bytes: int


class Runs:
    """Queues each request, and returns at once. Only ``wait`` and ``join`` block.

    One thread logs, in order, and another makes any uploads. A run's finish waits for the server on its own.
    """

    def __init__(self, options: dict[str, Any], image_kwargs: dict[str, Any], video_kwargs: dict[str, Any]) -> None:
        # A client that has given up on a run refuses its id from then on, so the user's timeout only brings a warning.
        slow_after = options["settings"].get("init_timeout") or math.inf
        settings = options["settings"] | {"init_timeout": client.SETTINGS["init_timeout"]}
        self.options = options | {"settings": settings}
        self.mode = client.mode_of(options)
        if self.mode == "online":
            client.require_key(options)
        self.stopped: set[str] = set()  # The trials whose Stop button has been pressed.
        self.failed = False
        self._loggable = partial(client.loggable, image=image_kwargs, video=video_kwargs)
        self._scratch: str | None = None
        if "dir" not in options:
            # Outside Ray's staging folder, whose sync would copy files that are still being written.
            self._scratch = tempfile.mkdtemp(prefix="raytrack-wandb-")
        self._folder = self._scratch or options["dir"]
        self._connector = Connector(self._folder, slow_after)
        # By trial. The logging thread changes these two, so any other iterates over a copy.
        self._open: dict[str, OpenRun] = {}
        self._finishing: dict[str, _Finishing] = {}
        self._calls_done = 0
        self._exiting = False
        self._once = Once()
        self._calls = CallQueue(self._guarded)
        self._uploader = Uploader(self._guarded)

    @property
    def unfinished(self) -> int:
        """Roughly how many runs have yet to finish. One that is still queued has about three calls."""
        return len(self._still_finishing()) + len(self._open) + self._calls.waiting() // 3

    def open(self, subject: Subject, earlier: int) -> None:
        """Start or resume the trial's run, and send those of its ``earlier`` rows that W&B lacks."""
        self._calls.put(partial(self._open_run, subject, earlier))

    def log(self, trial_id: str, number: int | None, row: Row, config: Row) -> None:
        """Update the run's config, and send a row. ``number`` is the row's place in the journal, if it is in one."""
        if self._calls.waiting() < _MOST_QUEUED:
            self._calls.put(partial(self._log, trial_id, number, row, config))
        elif number is None:
            self._once.warn("full", f"W&B is {_MOST_QUEUED:,} rows behind, and misses the rows until it catches up.")

    def upload(self, trial_id: str, checkpoint: Any, release: Release = nothing_to_release) -> None:
        """Log a checkpoint as an artifact. ``release`` is called once W&B has no more need of its files."""
        self._calls.put(partial(self._upload, trial_id, checkpoint, release))

    def close(self, trial_id: str, rows: int | None, summary: Row, failed: bool) -> None:
        """Finish the trial's run, once it has this many ``rows``."""
        self._calls.put(partial(self._close, trial_id, rows, summary, failed))

    def annotate(self, run_id: str, summary: Row) -> None:
        """Add to the summary of a run that another process has logged."""
        self._calls.put(partial(self._annotate, run_id, summary))

    def wait(self, busy: Callable[[], object], patience: Callable[[], float], limit: Callable[[], float]) -> bool:
        """Wait while ``busy``. False after ``patience`` seconds without progress, or ``limit`` seconds in all."""
        began = time.monotonic()
        progressed_at = began
        looked_at = began
        seen = _Progress(self._calls_done, 0)
        most_bytes: dict[str, int] = {}
        while busy():
            now = time.monotonic()
            if now - progressed_at >= patience() or now - began >= limit():
                return False
            if now - looked_at >= min(1.0, patience() / 4):
                looked_at = now
                progress = self._measure_progress(most_bytes)
                # Copying a checkpoint needs no server, and counts as progress.
                if progress != seen or self._uploader.is_copying:
                    progressed_at = time.monotonic()
                seen = progress
            time.sleep(0.05)
        return True

    def join(self, patience: Callable[[], float], limit: Callable[[], float]) -> None:
        """Wait for all runs to finish."""
        self._calls.put(self._end)
        self._calls.close()
        if not self.wait(self._calls.ended.running, patience, limit):
            self.failed = True
            logger.warning(f"W&B has not finished in time. {_LATER}. The client's own files are in {self._folder}.")
        elif self._scratch and not self.failed:
            shutil.rmtree(self._scratch, ignore_errors=True)
        if self._connector.orphans or self._calls.ended.running():
            atexit.register(self._abandon)

    def _measure_progress(self, most_bytes: dict[str, int]) -> _Progress:
        """Raise ``most_bytes`` to what each run has uploaded. A retry counts from nothing again: no progress."""
        runs = [open_run.run for open_run in list(self._open.values())]
        runs += [finishing.run for finishing in self._still_finishing().values()]
        for run in runs:
            most_bytes[run.id] = max(most_bytes.get(run.id, 0), client.uploaded_bytes(run) or 0)
        return _Progress(self._calls_done, sum(most_bytes.values()))

    def _still_finishing(self) -> dict[str, _Finishing]:
        known = self._finishing.copy()
        return {trial_id: finishing for trial_id, finishing in known.items() if finishing.ended.running()}

    def _abandon(self) -> None:
        """Let the process exit although the client is still waiting for the server."""
        if any(call.running() for call in (self._calls.ended, *self._connector.orphans)):
            self._exiting = True
            client.kill_service()

    # The rest runs on the threads.

    def _guarded(self, call: Call) -> None:
        """Make a call, and turn its failure into a warning."""
        try:
            if not self._exiting:
                call()
        except Exception as error:
            self.failed = True
            self._once.warn(
                type(error), f"W&B failed, and the sweep goes on: {type(error).__name__}: {error}. {_LATER}."
            )
        self._calls_done += 1

    def _open_run(self, subject: Subject, earlier: int) -> None:
        if subject.trial_id in self._finishing:
            futures.wait([self._finishing[subject.trial_id].ended])
        options = self._options_for(subject)
        if self.mode == "online":
            open_run = self._open_online(subject, options)
        else:
            open_run = self._open_offline(subject, options, earlier)
        open_run.define_steps()
        self._open[subject.trial_id] = open_run
        open_run.catch_up(earlier)

    def _options_for(self, subject: Subject) -> dict[str, Any]:
        options: dict[str, Any] = {"dir": self._scratch, "reinit": "create_new", "name": subject.name, **self.options}
        options["name"] = shortened(options["name"], subject.trial_id)
        options["group"] = shortened(options["group"])
        # The client's own answer to the Stop button is a SIGINT, which would end the whole sweep.
        options["settings"] = {"stop_fn": partial(self.stopped.add, subject.trial_id), **options["settings"]}
        return options

    def _open_online(self, subject: Subject, options: dict[str, Any]) -> OpenRun:
        earlier_id = None
        if subject.may_have_a_run:
            earlier_id = subject.trial_id
        record = RunRecord.of(subject.folder, options, earlier_id)
        run = self._connector.open(subject.trial_id, record, options)
        return OpenRun(run, subject, record, run.step, self._loggable)

    def _open_offline(self, subject: Subject, options: dict[str, Any], earlier: int) -> OpenRun:
        """Open a run that reaches no server. It gets the earlier rows again, unless a stored offline run has them."""
        next_row = 0
        if self.mode == "disabled" or (subject.folder / _OFFLINE_RUNS).folders():
            next_row = earlier
        return OpenRun(wandb.init(id=subject.trial_id, **options), subject, None, next_row, self._loggable)

    def _living_run(self, trial_id: str, check_every: float = 0.0) -> OpenRun | None:
        """Return the trial's open run, after replacing it if it has been deleted in W&B."""
        open_run = self._open.get(trial_id)
        if open_run and open_run.record and time.monotonic() - open_run.checked_at >= check_every:
            open_run.checked_at = time.monotonic()
            if self._connector.is_deleted(open_run.run.id):
                self._replace(open_run, open_run.record)
        return self._open.get(trial_id)

    def _replace(self, deleted: OpenRun, record: RunRecord) -> None:
        """Open a new run, with the config and all the rows that the deleted one was given."""
        trial_id = deleted.subject.trial_id
        config = deleted.run.config.as_dict()
        config.pop("_wandb", None)
        record.start_over(trial_id)
        del self._open[trial_id]
        self._connector.discard(deleted.run)
        self._open_run(deleted.subject, deleted.next_row)
        self._open[trial_id].update_config(config)

    def _log(self, trial_id: str, number: int | None, row: Row, config: Row) -> None:
        open_run = self._living_run(trial_id, _CHECK_SECONDS)
        if open_run:
            open_run.update_config(config)
            open_run.send(number, row)

    def _upload(self, trial_id: str, checkpoint: Any, release: Release) -> None:
        if trial_id in self._open:
            self._uploader.add(self._open[trial_id], checkpoint, release)
        else:
            release()

    def _close(self, trial_id: str, rows: int | None, summary: Row, failed: bool) -> None:
        open_run = self._living_run(trial_id)
        if open_run is None:
            return
        try:
            open_run.catch_up(rows or 0)
        finally:
            finish = partial(self._finish, open_run, summary, failed)
            ended = in_background(self._guarded, finish)
            self._finishing = self._still_finishing() | {trial_id: _Finishing(ended, open_run.run)}
            del self._open[trial_id]

    def _finish(self, open_run: OpenRun, summary: Row, failed: bool) -> None:
        """Finish a run, and leave in the trial's folder its record, or its files if it is offline."""
        run = open_run.run
        record = open_run.record
        subject = open_run.subject
        all_uploaded = open_run.wait_for_uploads()
        files = Path(run.dir).parent
        run.summary.update(summary)
        run.finish(exit_code=int(failed))
        if record and self._connector.is_deleted(run.id):
            record.start_over(subject.trial_id)
            raise OSError(f"the new run of trial {subject.trial_id} has no rows yet")
        if record:
            record.finished = all_uploaded
            record.rows = open_run.next_row
            record.store()
        elif self.mode == "offline":
            target = subject.folder / _OFFLINE_RUNS / files.name
            target.create()
            copy_files(str(files), target.path, LocalFileSystem(), target.filesystem, use_threads=False)

    def _annotate(self, run_id: str, summary: Row) -> None:
        options = {"dir": self._scratch, "reinit": "create_new", **self.options, "id": run_id, "resume": "allow"}
        options.pop("group", None)  # The sweep's would replace the run's own.
        run = self._connector.connect(options)
        run.summary.update(summary)
        run.finish()

    def _end(self) -> None:
        self._uploader.close()
        futures.wait([finishing.ended for finishing in self._finishing.values()])
