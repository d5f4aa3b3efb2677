"""Sync checkpoints and journals on a thread, for ``Writer``, which never waits for a disk while trials run.

A checkpoint is replaced in four steps, so that a power cut between any two leaves one to resume from:

1. The new checkpoint is synced. Until then the engine lets it displace no other.
2. A journal record evicts the old one.
3. The journals are synced. That is all of them, as the new checkpoint may be another trial's.
4. The old folder is deleted.
"""

import threading
from collections.abc import Iterable
from concurrent import futures
from concurrent.futures import Executor, Future
from dataclasses import dataclass

from raytrack.store.folder import Folder


@dataclass(frozen=True)
class CheckpointSync:
    trial: str
    names: tuple[str, ...]
    future: Future[None]


class _Unsynced:
    """Paths that wait for a sync. Each sync takes all that have gathered, so a slow disk gets fewer requests."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._paths: set[str] = set()
        self._lock = threading.Lock()

    def add(self, paths: Iterable[str]) -> None:
        with self._lock:
            self._paths.update(paths)

    def sync(self) -> None:
        """Once this returns, every path that was added before the call is synced. Calls must not overlap."""
        with self._lock:
            paths, self._paths = self._paths, set()
        try:
            if paths:
                self._folder.sync(sorted(paths))
        except BaseException:
            self.add(paths)
            raise


class Syncs:
    """Paths are relative to the experiment's folder. ``background`` runs one job at a time, in order."""

    def __init__(self, experiment: Folder, background: Executor) -> None:
        self._experiment = experiment
        self._background = background
        self._records = _Unsynced(experiment)
        self._checkpoints: dict[str, _Unsynced] = {}  # By trial, so that one trial's fault holds up no other.
        self._begun: list[CheckpointSync] = []
        self._before_deleting: dict[tuple[str, str], Future[None]] = {}

    def begin_checkpoints(self, trial: str, names: tuple[str, ...]) -> None:
        unsynced = self._checkpoints.setdefault(trial, _Unsynced(self._experiment))
        unsynced.add(f"{trial}/{name}" for name in names)
        self._begun.append(CheckpointSync(trial, names, self._background.submit(unsynced.sync)))

    def take_checkpoints(self) -> list[CheckpointSync]:
        """Return the syncs of checkpoints that have ended, well or not."""
        ended = []
        while self._begun and self._begun[0].future.done():
            ended.append(self._begun.pop(0))
        return ended

    def journal_changed(self, path: str) -> None:
        if self._experiment.is_on_disk:
            self._records.add([path])

    def may_delete(self, trial: str, name: str, discarded: Iterable[str]) -> bool:
        """Say whether the records that discard this folder are synced, and begin that if need be.

        One sync serves all the trial's ``discarded`` folders. A sync that failed raises here, and is begun again.
        """
        if (trial, name) not in self._before_deleting:
            future = self._background.submit(self._records.sync)
            for other in discarded:
                self._before_deleting.setdefault((trial, other), future)
        if not self._before_deleting[trial, name].done():
            return False
        self._before_deleting.pop((trial, name)).result()
        return True

    def wait(self, seconds: float) -> None:
        """Wait this long for the syncs that have begun."""
        begun = [sync.future for sync in self._begun]
        futures.wait([*begun, *self._before_deleting.values()], seconds)

    def close(self) -> None:
        self._background.shutdown(wait=False, cancel_futures=True)
