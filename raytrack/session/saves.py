"""Store a trial's checkpoints from its workers, while the loop waits or while it goes on."""

import json
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, Protocol

from raytrack._log import Once, logger
from raytrack._ranks import Ranks, RanksApart, gather
from raytrack._ray import channel
from raytrack._ray.channel import Note
from raytrack.engine.manifests import METADATA, Files, damage
from raytrack.session.attempt import Save
from raytrack.session.destinations import Trial
from raytrack.session.folders import FolderJob
from raytrack.store.folder import Folder
from raytrack.store.uploads import Patience

IN_FLIGHT = 2  # One is being written and one waits, each with its copy in host memory or on local disk.
_once = Once()


class Job(Protocol):
    can_wait: bool  # Its source is ours, so the loop need not wait for it.

    def write(self, folder: Folder, ranks: Ranks | None) -> Files:
        """All ranks call it together, and all raise if one does. Returns the whole checkpoint's manifest."""

    def finish(self, stored: bool) -> None: ...


class StateJob:
    can_wait = True

    def __init__(self, save: Save) -> None:
        self._save = save

    def write(self, folder: Folder, ranks: Ranks | None) -> Files:
        rank, size = (ranks.rank, ranks.size) if ranks else (0, 1)
        own = self._save.staged.write(folder.filesystem, folder.path, rank, size, lambda item: gather(ranks, item))
        manifest = {name: size for files in gather(ranks, own) for name, size in files.items()}
        problem = None
        try:
            if rank == 0 and self._save.metadata:
                folder.write(METADATA, json.dumps(self._save.metadata).encode())
            problem = damage(manifest, folder.sizes()) if rank == 0 else None
        except Exception as error:  # The other ranks must hear of it.
            problem = str(error)
        if problem := gather(ranks, problem)[0]:
            raise OSError(problem)
        return manifest

    def finish(self, stored: bool) -> None:
        self._save.staged.release()


class Saves:
    """Background saves are written one after another, so the ranks' exchanges for them pair up."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._patience = Patience()
        self._writer = ThreadPoolExecutor(1, "raytrack-save")
        self._in_flight: deque[Future[None]] = deque()
        self._background_ranks: Ranks | None = None
        self.write_seconds = 0.0  # Of the last save in the background.

    def wait_for_room(self) -> None:
        self.wait(leaving=IN_FLIGHT - 1)

    def wait(self, leaving: int = 0) -> None:
        while self._in_flight and (len(self._in_flight) > leaving or self._in_flight[0].done()):
            self._in_flight.popleft().result()

    def send(
        self, metrics: dict[str, Any], step: int | None, save: Save | None, ranks: Ranks | None, validating: float
    ) -> None:
        trial, began = self._trial, time.monotonic()
        if save is None:
            return trial.deliver(
                metrics, Note(validating=validating, step=step) if validating or step is not None else None
            )
        folder = trial.next_folder()
        job: Job = FolderJob(save, folder, ranks) if save.staged is None else StateJob(save)
        if job.can_wait and trial.brief and not trial.brief.foreground and trial.loop_thread:
            if ranks and self._background_ranks is None:
                self._background_ranks = ranks.another()
            self._in_flight.append(self._writer.submit(self._store_in_background, job, folder))
            note = Note(folder.name)
        else:
            if job.can_wait and trial.loop_thread:
                why = "under PBT, which clones it at once" if trial.brief else "without TrackingCallback"
                _once.warn("foreground", f"The loop waits for each checkpoint's upload {why}.")
            self.wait()
            note = self._store(job, folder, ranks)
            if note.failure and trial.brief is None:
                raise OSError(f"{folder.path} could not be stored, as {note.failure}")
        saving = save.seconds + time.monotonic() - began
        note = replace(note, saving=saving, validating=validating, step=step, scored_later=save.scored_later)
        trial.deliver(metrics, note)

    def _store(self, job: Job, folder: Folder, ranks: Ranks | None) -> Note:
        stored = False
        try:
            manifest = self._patience.keep_trying(
                folder.path, lambda: job.write(folder, ranks), lambda gives_up: any(gather(ranks, gives_up))
            )
            if not manifest:
                return Note(folder.name, failure="the folder that was reported has no files")
            stored = True
            self._trial.stored(folder)
            return Note(folder.name, manifest)
        except RanksApart:
            raise
        except Exception as error:  # A user's own filesystem can raise anything.
            return Note(folder.name, failure=f"its upload failed ({type(error).__name__}: {error})")
        finally:
            job.finish(stored)

    def _store_in_background(self, job: Job, folder: Folder) -> None:
        began = time.monotonic()
        try:
            note = self._store(job, folder, self._background_ranks)
        except RanksApart as error:
            # The loop meets the same at its next report, and fails the attempt.
            return logger.error(f"{folder.path} was not stored: {error}")
        self.write_seconds = time.monotonic() - began
        if self._trial.leads:
            channel.post(folder, note)
