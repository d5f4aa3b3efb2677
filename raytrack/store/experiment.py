"""An experiment as it stands in storage."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import pyarrow as pa
from pyarrow.fs import FileSystem

from raytrack._log import logger
from raytrack.metrics.checks import sign_of
from raytrack.metrics.lookup import MISSING, find, names, score, suggest
from raytrack.policy.retention import Retention, rank
from raytrack.store import snapshots, table
from raytrack.store.checkpoint import TrackedCheckpoint, tracked
from raytrack.store.folder import Folder
from raytrack.store.journal import Journal
from raytrack.store.location import SWEEP, locate
from raytrack.store.stored_trial import StoredTrial
from raytrack.store.trial_log import JOURNAL

_T = TypeVar("_T")
_R = TypeVar("_R")


def load(source: Any, *, filesystem: FileSystem | None = None) -> "Experiment":
    """Open a running, finished, crashed or moved experiment, without starting Ray.

    ``source`` is its folder or URI, or what ``tune.run`` or ``Tuner.fit`` returned. Experiments of plain
    Ray open too. Nothing is unpickled.
    """
    if isinstance(source, Experiment):
        return source
    if isinstance(source, str | os.PathLike):
        return Experiment(locate(source, filesystem))
    if not hasattr(source, "experiment_path"):
        raise TypeError(f"expected a path, a URI, a ResultGrid or an ExperimentAnalysis, got {source!r:.80}")
    # A folder that was used for an earlier run too has that run's trials, which are no part of this result.
    if hasattr(source, "trials"):
        paths, own = [trial.path for trial in source.trials], source.trials[0].storage.storage_filesystem
    else:
        paths, own = [result.path for result in source], source.filesystem
    return Experiment(locate(source.experiment_path, filesystem or own), [p.rpartition("/")[2] for p in paths])


def _has(names: list[str], column: str) -> bool:
    return any(name == column or name.startswith(f"{column}/") for name in names)


class Experiment:
    """Made by ``raytrack.load``. Load again to see what a running sweep has added."""

    def __init__(self, folder: Folder, trial_folders: Iterable[str] | None = None) -> None:
        self._folder = folder
        self.path = folder.path
        contents = Journal(folder / SWEEP / JOURNAL).read()
        for problem in contents.damage:
            logger.warning(f"{problem}. It is skipped.")
        sessions = [event for event in contents.events if event["event"] == "session"]
        self._session = sessions[-1] if sessions else {}
        self._finished = bool(contents.events) and contents.events[-1].get("state") == "finished"
        self._retention = Retention(**self._session.get("retention", {}))
        folders = [folder / name for name in trial_folders or folder.folders() if name != SWEEP]
        self._trials = [trial for trial in self._each(StoredTrial, folders) if trial.is_trial]
        if untracked := [trial for trial in self._trials if not trial.tracked]:
            states = snapshots.trial_states(folder)
            for trial in untracked:
                trial.log.state = states.get(trial.folder.name, "unknown")
            self._finished |= not sessions and bool(states) and {*states.values()} <= {"finished", "failed"}
        if not (self._trials or sessions or snapshots.sessions(folder)):
            inside = [one.name for one in folders if snapshots.sessions(one)]
            hint = f" These are in it: {', '.join(inside[:5])}." if inside else ""
            raise FileNotFoundError(f"{folder.path} is not an experiment's folder.{hint}")

    def __repr__(self) -> str:
        return f"Experiment({self.path!r}, {len(self._trials)} trials)"

    def checkpoints(self) -> list[TrackedCheckpoint]:
        """The checkpoints that exist, by trial and oldest first."""
        existing = self._each(lambda trial: trial.existing, self._trials)
        return [
            tracked(trial.folder, trial.log.trial_id, saved)
            for trial, group in zip(self._trials, existing, strict=True)
            for saved in group
        ]

    def best(self, metric: str, mode: str = "max") -> TrackedCheckpoint:
        """The best checkpoint over all trials and steps; a ``ValueError`` if none has that score."""
        best = self._ranked(metric, mode)[0]
        best.score(metric)  # Warns if the name fits two of its values.
        return best

    def history(
        self, columns: Sequence[str] | None = None, trials: Sequence[str] | None = None, superseded: bool = False
    ) -> pa.Table:
        """A row for each step of each trial, with a slash-named column for each metric.

        Args:
            columns: Metrics, or groups such as ``val``. ``trial_id`` and ``training_iteration`` always come.
            trials: Trial ids.
            superseded: Add the rows that a restore rolled back, and a ``superseded`` column to tell them by.
        """
        columns = [columns] if isinstance(columns, str) else columns
        chosen = self._trials
        if trials is not None:
            ids = {trial.log.trial_id: trial for trial in chosen}
            wanted = [trials] if isinstance(trials, str) else trials
            if unknown := [one for one in wanted if one not in ids]:
                raise KeyError(f"there is no trial {unknown[0]!r}. {suggest(str(unknown[0]), ids)}")
            chosen = [ids[one] for one in wanted]
        with ThreadPoolExecutor(self._threads()) as pool:  # Arrow decodes Parquet without the GIL.
            tables = list(pool.map(lambda trial: trial.history(columns), chosen))
        if superseded:
            old = [trial.superseded(columns) for trial in chosen]
            tables = [
                part.append_column("superseded", pa.repeat(flag, len(part)))
                for pair in zip(tables, old, strict=True)
                for part, flag in zip(pair, (False, True), strict=True)
            ]
        history = table.join([part for part in tables if len(part)])
        for column in columns or ():
            if not _has(history.column_names, column):
                if not _has(known := self.history().column_names, column):
                    raise KeyError(f"there is no column {column!r}. {suggest(column, known)}")
                history = history.append_column(column, pa.nulls(len(history)))
        return history

    def _ranked(self, metric: str, mode: str) -> list[TrackedCheckpoint]:
        """The scored checkpoints, best first."""
        sign_of(mode)
        everything = [(trial, saved) for trial in self._trials for saved in trial.existing]
        scored = [(trial, saved) for trial, saved in everything if score(metric, saved.metrics) is not None]
        if scored:
            scored.sort(key=lambda pair: rank(score(metric, pair[1].metrics), mode, pair[1].time), reverse=True)
            return [tracked(trial.folder, trial.log.trial_id, saved) for trial, saved in scored]
        if not everything:
            why = "There are no checkpoints."
        elif any(find(metric, saved.metrics) is not MISSING for _, saved in everything):
            why = "Its values are all NaN or not numbers."
        elif metric in (known := self.history().column_names):
            why = "It was reported only at steps that saved no checkpoint."
        else:
            why = suggest(metric, {*known, *names(everything[-1][1].metrics)})
        raise ValueError(f"no scored checkpoint for {metric!r} in {self.path}. {why}")

    def _threads(self) -> int:
        return min(8, os.cpu_count() or 1) if self._folder.filesystem.type_name == "local" else 16

    def _each(self, work: Callable[[_T], _R], items: list[_T]) -> list[_R]:
        if self._folder.filesystem.type_name == "local":
            return [work(item) for item in items]
        with ThreadPoolExecutor(self._threads()) as pool:  # An object store's time is mostly latency.
            return list(pool.map(work, items))
