"""Sync checkpoints and journals on a thread, for ``Writer``, which never waits for a disk while trials run.

A checkpoint is replaced in four steps, so that a power cut between any two leaves one to resume from:

1. The new checkpoint is synced. Until then the engine lets it displace no other.
2. A journal record evicts the old one.
3. The journals are synced. That is all of them, as the new checkpoint may be another trial's.
4. The old folder is deleted.
"""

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


@dataclass(frozen=True)
class _JournalSync:
    paths: frozenset[str]
    future: Future[None]


class Syncs:
    """Paths are relative to the experiment's folder."""

    def __init__(self, experiment: Folder, background: Executor) -> None:
        self._experiment = experiment
        self._background = background
        self._checkpoints: list[CheckpointSync] = []
        self._unsynced_records: set[str] = set()
        self._before_deleting: dict[tuple[str, str], _JournalSync] = {}

    def begin_checkpoints(self, trial: str, names: tuple[str, ...]) -> None:
        paths = [f"{trial}/{name}" for name in names]
        future = self._background.submit(self._experiment.sync, paths)
        self._checkpoints.append(CheckpointSync(trial, names, future))

    def take_checkpoints(self) -> list[CheckpointSync]:
        """Return the syncs of checkpoints that have ended, well or not."""
        ended = [sync for sync in self._checkpoints if sync.future.done()]
        self._checkpoints = [sync for sync in self._checkpoints if sync not in ended]
        return ended

    def journal_changed(self, path: str) -> None:
        if self._experiment.is_on_disk:
            self._unsynced_records.add(path)

    def may_delete(self, trial: str, name: str, discarded: Iterable[str]) -> bool:
        """Say whether the records that discard this folder are synced, and begin that if need be.

        One sync serves all the trial's ``discarded`` folders. A sync that failed raises here, and is begun again.
        """
        if (trial, name) not in self._before_deleting:
            self._begin_journals(trial, discarded)
        sync = self._before_deleting[trial, name]
        if not sync.future.done():
            return False
        del self._before_deleting[trial, name]
        sync.future.result()
        self._unsynced_records -= sync.paths
        return True

    def wait(self, seconds: float) -> None:
        """Wait this long for the syncs that have begun."""
        begun = [sync.future for sync in self._checkpoints]
        begun += [sync.future for sync in self._before_deleting.values()]
        futures.wait(begun, seconds)

    def close(self) -> None:
        self._background.shutdown(wait=False, cancel_futures=True)

    def _begin_journals(self, trial: str, discarded: Iterable[str]) -> None:
        paths = frozenset(self._unsynced_records)
        sync = _JournalSync(paths, self._background.submit(self._experiment.sync, sorted(paths)))
        for name in discarded:
            self._before_deleting.setdefault((trial, name), sync)
