"""Every call to W&B, kept off the driver's thread."""

import atexit
import math
import queue
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import wandb
from pyarrow.fs import LocalFileSystem, copy_files

from raytrack._log import Once, logger
from raytrack.engine.rows import GLOBAL_STEP, Row
from raytrack.integrations.wandb import client
from raytrack.integrations.wandb.receipts import Receipt
from raytrack.integrations.wandb.rows import STEP, artifact_name, shortened
from raytrack.store.folder import Folder

_MOST_QUEUED = 50_000
_CHECK_SECONDS = 2.0
_LATER = "`raytrack sync EXPERIMENT` sends what is missing"


@dataclass
class Subject:
    """The trial that a run is for. ``rows`` reads all its rows from its journal.

    One that ``may_have_a_run`` reported before it had a receipt, as an earlier raytrack or Ray's own logger leaves it.
    """

    trial_id: str
    name: str
    folder: Folder
    rows: Callable[[], Sequence[Row]]
    may_have_a_run: bool = False


@dataclass
class _Open:
    run: Any
    subject: Subject
    receipt: Receipt | None  # None if the run is offline.
    next_row: int
    config: dict[str, Any] = field(default_factory=dict)
    has_global_step: bool = False
    uploads: list[Future[None]] = field(default_factory=list)
    checked_at: float = 0.0  # For whether it has been deleted.


class _Deleted(Exception):
    pass


class _Worker:
    """A thread that a process need not wait for at its exit, as it would for an executor's."""

    def __init__(self, name: str, guarded: Callable[[Callable[[], None]], None]) -> None:
        self.calls: queue.Queue[Callable[[], None] | None] = queue.Queue()
        self.thread = threading.Thread(target=self._work, args=[guarded], name=name, daemon=True)
        self.thread.start()

    def _work(self, guarded: Callable[[Callable[[], None]], None]) -> None:
        for call in iter(self.calls.get, None):
            guarded(call)


def _in_a_thread(call: Callable[[], Any]) -> tuple[threading.Thread, Future[Any]]:
    done: Future[Any] = Future()

    def work() -> None:
        try:
            done.set_result(call())
        except BaseException as error:
            done.set_exception(error)

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    return thread, done


class Runs:
    """One thread logs, in order, and another uploads. A run's finish, which waits for the server, gets its own.

    A row's ``number`` is its place among the trial's rows. W&B keeps it as ``_step``, so it knows which it has.
    """

    def __init__(self, options: dict[str, Any], image_kwargs: dict[str, Any], video_kwargs: dict[str, Any]) -> None:
        # A client that has given up on a run refuses its id from then on, so the user's timeout only brings a warning.
        self._slow_after = options["settings"].get("init_timeout") or math.inf
        self.options = options | {"settings": options["settings"] | {"init_timeout": client.SETTINGS["init_timeout"]}}
        self.mode = client.mode_of(options)
        if self.mode == "online":
            client.require_key(options)
        self.stopped: set[str] = set()  # The trials whose Stop button has been pressed.
        self.failed = False
        self._value = partial(client.loggable, image=image_kwargs, video=video_kwargs)
        # Outside Ray's staging folder, whose sync would copy files that are still being written.
        self._scratch = None if "dir" in options else tempfile.mkdtemp(prefix="raytrack-wandb-")
        self._folder = self._scratch or options["dir"]
        self._open: dict[str, _Open] = {}
        self._orphans: list[threading.Thread] = []  # The client's calls for deleted runs, which may never return.
        self._finishing: dict[str, tuple[threading.Thread, Any]] = {}
        self._calls_done = 0
        self._copying = False  # A checkpoint, to the driver's disk. That needs no server, and counts as progress.
        self._exiting = False
        self._once = Once()
        self._logger, self._uploader = (_Worker(f"raytrack-wandb-{job}", self._guarded) for job in ("log", "upload"))

    @property
    def unfinished(self) -> int:
        """Roughly how many runs have yet to finish."""
        closing = sum(thread.is_alive() for thread, _ in [*self._finishing.values()])
        return closing + len(self._open) + self._logger.calls.qsize() // 3

    def open(self, subject: Subject, earlier: int) -> None:
        """Start or resume the trial's run, and send those of its ``earlier`` rows that W&B lacks."""
        self._logger.calls.put(partial(self._init, subject, earlier))

    def log(self, trial_id: str, number: int | None, row: Row, config: Row) -> None:
        """Without a ``number`` the row is in no journal, and goes after the last."""
        if self._logger.calls.qsize() < _MOST_QUEUED:
            self._logger.calls.put(partial(self._log, trial_id, number, row, config))
        elif number is None:
            self._once.warn("full", f"W&B is {_MOST_QUEUED:,} rows behind, and misses the rows until it catches up.")

    def upload(self, trial_id: str, checkpoint: Any, on_copied: Callable[[], object] = bool) -> None:
        """``on_copied`` is called once W&B has no more need of the checkpoint's files."""
        self._logger.calls.put(partial(self._queue_upload, trial_id, checkpoint, on_copied))

    def close(self, trial_id: str, rows: int | None, summary: Row, failed: bool) -> None:
        self._logger.calls.put(partial(self._close, trial_id, rows, summary, failed))

    def annotate(self, run_id: str, summary: Row) -> None:
        """Add to the summary of a run that another process has logged."""
        self._logger.calls.put(partial(self._annotate, run_id, summary))

    def wait(self, busy: Callable[[], object], patience: Callable[[], float], limit: Callable[[], float]) -> bool:
        """Wait while ``busy``. False after ``patience`` seconds without progress, or ``limit`` seconds in all."""
        began = progressed = looked = time.monotonic()
        seen: tuple[int, int] = self._calls_done, 0
        sent: dict[str, int] = {}
        while busy():
            if (now := time.monotonic()) - progressed >= patience() or now - began >= limit():
                return False
            if now - looked >= min(1.0, patience() / 4):
                runs = [entry.run for entry in [*self._open.values()]]
                runs += [run for thread, run in [*self._finishing.values()] if thread.is_alive()]
                # A retry counts its bytes from nothing again, which is no progress.
                sent |= {run.id: max(sent.get(run.id, 0), client.uploaded_bytes(run) or 0) for run in runs}
                looked, before, seen = now, seen, (self._calls_done, sum(sent.values()))
                progressed = time.monotonic() if seen != before or self._copying else progressed
            time.sleep(0.05)
        return True

    def join(self, patience: Callable[[], float], limit: Callable[[], float]) -> None:
        """Wait for all runs to finish."""
        self._logger.calls.put(self._end)
        self._logger.calls.put(None)
        if not self.wait(self._logger.thread.is_alive, patience, limit):
            self.failed = True
            logger.warning(f"W&B has not finished in time. {_LATER}. The client's own files are in {self._folder}.")
        elif self._scratch and not self.failed:
            shutil.rmtree(self._scratch, ignore_errors=True)
        if self._orphans or self._logger.thread.is_alive():
            atexit.register(self._abandon)

    def _end(self) -> None:
        self._uploader.calls.put(None)
        for thread, _ in [*self._finishing.values()]:
            thread.join()

    def _abandon(self) -> None:
        if any(thread.is_alive() for thread in (self._logger.thread, *self._orphans)):
            self._exiting = True
            client.kill_service()

    def _guarded(self, call: Callable[[], None]) -> None:
        try:
            if not self._exiting:
                call()
        except Exception as error:
            self.failed = True
            self._once.warn(
                type(error), f"W&B failed, and the sweep goes on: {type(error).__name__}: {error}. {_LATER}."
            )
        self._calls_done += 1

    def _init(self, subject: Subject, earlier: int) -> None:
        if closing := self._finishing.get(subject.trial_id):
            closing[0].join()
        options: dict[str, Any] = {"dir": self._scratch, "reinit": "create_new", "name": subject.name, **self.options}
        options |= {key: shortened(options[key], subject.trial_id * (key == "name")) for key in ("name", "group")}
        # The client's own answer to the Stop button is a SIGINT, which would end the whole sweep.
        options["settings"] = {"stop_fn": partial(self.stopped.add, subject.trial_id), **options["settings"]}
        if self.mode == "online":
            receipt = Receipt.of(subject.folder, options, subject.trial_id if subject.may_have_a_run else None)
            try:
                run = self._resume(subject, receipt, options)
            except _Deleted:
                receipt.start_over(subject.trial_id)
                run = self._resume(subject, receipt, options)
            if receipt.entity != run.entity:
                receipt.entity = run.entity
                receipt.store()
            entry = _Open(run, subject, receipt, run.step)
        else:
            copied = self.mode == "disabled" or (subject.folder / "wandb").folders()
            entry = _Open(wandb.init(id=subject.trial_id, **options), subject, None, earlier if copied else 0)
        # W&B drops a row whose own step goes backwards. A step metric takes rollbacks and late scores.
        entry.run.define_metric(STEP, hidden=True)
        entry.run.define_metric("*", step_metric=STEP)
        self._open[subject.trial_id] = entry
        self._catch_up(entry, earlier)

    def _resume(self, subject: Subject, receipt: Receipt, options: dict[str, Any]) -> Any:
        """A run has the trial's id, unless a trial of another sweep has taken that."""
        if receipt.run_id is None:
            receipt.store()
            try:
                run = self._connect({"resume": "never", **options, "id": subject.trial_id})
            except wandb.Error as error:
                if not client.is_taken(error):
                    raise
                receipt.take_another_id(subject.trial_id)
            else:
                receipt.run_id = subject.trial_id
                receipt.store()
                return run
        receipt.finished = False
        receipt.store()
        return self._connect({"resume": "allow", **options, "id": receipt.run_id})

    def _connect(self, options: dict[str, Any]) -> Any:
        """It waits out an outage, as no other run could log either. The end of the sweep has the deadline."""
        (thread, run), began = _in_a_thread(partial(wandb.init, **options)), time.monotonic()
        while not futures.wait([run], 0.5).done:
            if client.is_deleted(self._folder, options["id"]):
                self._orphans.append(thread)
                raise _Deleted
            if time.monotonic() - began > self._slow_after:
                self._once.warn("slow", "W&B has not answered within init_timeout. Its rows go once it does.")
        if (error := run.exception()) and client.says_deleted(str(error)):
            raise _Deleted from error
        return run.result()

    def _replace_if_deleted(self, trial_id: str, every: float = 0.0) -> _Open | None:
        """The trial's open run. A new one gets all the rows that the old one was given."""
        entry = self._open.get(trial_id)
        if entry and entry.receipt and time.monotonic() - entry.checked_at >= every:
            entry.checked_at = time.monotonic()
            if client.is_deleted(self._folder, entry.run.id):
                config = entry.run.config.as_dict()
                config.pop("_wandb", None)
                entry.receipt.start_over(trial_id)
                del self._open[trial_id]
                self._orphans.append(_in_a_thread(entry.run.finish)[0])
                self._init(entry.subject, entry.next_row)
                self._send(self._open[trial_id], None, {}, config)
        return self._open.get(trial_id)

    def _catch_up(self, entry: _Open, number: int) -> None:
        if entry.next_row < number:
            for row in entry.subject.rows()[entry.next_row : number]:
                self._send(entry, entry.next_row, row, {})

    def _log(self, trial_id: str, number: int | None, row: Row, config: Row) -> None:
        if entry := self._replace_if_deleted(trial_id, _CHECK_SECONDS):
            self._send(entry, number, row, config)

    def _send(self, entry: _Open, number: int | None, row: Row, config: Row) -> None:
        if changed := {key: value for key, value in config.items() if entry.config.get(key) != repr(value)}:
            entry.config |= {key: repr(value) for key, value in changed.items()}
            entry.run.config.update(self._value(changed), allow_val_change=True)
        if not row:
            return
        self._catch_up(entry, number or 0)
        if GLOBAL_STEP in row and not entry.has_global_step:
            entry.has_global_step = True
            entry.run.define_metric("*", step_metric=GLOBAL_STEP)
        # A run that is ahead of the journal was begun by another logger, and still gets every new row.
        step = max(entry.next_row, number or 0)
        entry.next_row = step + 1
        entry.run.log(self._value(row), step=step, commit=True)

    def _queue_upload(self, trial_id: str, checkpoint: Any, on_copied: Callable[[], object]) -> None:
        entry, name = self._open.get(trial_id), checkpoint.path.rpartition("/")[2]
        if entry is None or (entry.receipt and name in entry.receipt.uploaded):
            on_copied()
            return
        done: Future[None] = Future()
        entry.uploads.append(done)

        def upload() -> None:
            try:
                artifact = wandb.Artifact(artifact_name(entry.subject.name, entry.run.id), type="model")
                self._copy(checkpoint, artifact)
                on_copied()
                entry.run.log_artifact(artifact)
                if entry.receipt:  # One at a time, as each has a copy on the driver's disk until it has gone.
                    client.wait_until_stored(artifact)
                    entry.receipt.uploaded.append(name)
                    entry.receipt.store()
                done.set_result(None)
            except BaseException as error:
                on_copied()
                done.set_exception(error)
                raise

        self._uploader.calls.put(upload)

    def _copy(self, checkpoint: Any, artifact: Any) -> None:
        self._copying = True
        try:
            with checkpoint.as_directory() as folder:
                artifact.add_dir(folder, skip_cache=True)  # The cache would keep every checkpoint on this disk.
        finally:
            self._copying = False

    def _close(self, trial_id: str, rows: int | None, summary: Row, failed: bool) -> None:
        if (entry := self._replace_if_deleted(trial_id)) is None:
            return
        try:
            self._catch_up(entry, rows or 0)
        finally:
            finish = partial(self._finish, entry, summary, failed)
            thread = threading.Thread(target=self._guarded, args=[finish], daemon=True)
            thread.start()
            alive = {key: pair for key, pair in self._finishing.items() if pair[0].is_alive()}
            self._finishing = alive | {trial_id: (thread, entry.run)}
            del self._open[trial_id]

    def _annotate(self, run_id: str, summary: Row) -> None:
        # Without the sweep's group, which would replace the run's own.
        options = {name: value for name, value in self.options.items() if name != "group"}
        run = self._connect({"dir": self._scratch, "reinit": "create_new", **options, "id": run_id, "resume": "allow"})
        run.summary.update(summary)
        run.finish()

    def _finish(self, entry: _Open, summary: Row, failed: bool) -> None:
        uploaded = not any(done.exception() for done in futures.wait(entry.uploads).done)
        files = Path(entry.run.dir).parent
        entry.run.summary.update(summary)
        entry.run.finish(exit_code=int(failed))
        if entry.receipt and client.is_deleted(self._folder, entry.run.id):
            entry.receipt.start_over(entry.subject.trial_id)
            raise OSError(f"the new run of trial {entry.subject.trial_id} has no rows yet")
        if entry.receipt:
            entry.receipt.finished, entry.receipt.rows = uploaded, entry.next_row
            entry.receipt.store()
        elif self.mode == "offline":
            target = entry.subject.folder / "wandb" / files.name
            target.create()
            copy_files(str(files), target.path, LocalFileSystem(), target.filesystem, use_threads=False)
