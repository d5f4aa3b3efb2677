"""A sweep as it stands in storage. ``Experiment``, the commands and ``revalidate`` all read it through this."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import NamedTuple

import pyarrow as pa

from raytrack._log import logger
from raytrack.engine.events import Added, Event, Revalidated, SessionBegan, StateChanged
from raytrack.engine.pins import FORKED, Pins, Place, clone_sources, place_of
from raytrack.engine.rows import Row
from raytrack.engine.trial import Checkpoint
from raytrack.results import overview, untracked
from raytrack.results.checkpoint import TrackedCheckpoint, tracked
from raytrack.results.listed import Listed, listed_trials
from raytrack.results.stored_trial import StoredTrial
from raytrack.store import outcomes, settings, snapshots, table
from raytrack.store.folder import Folder
from raytrack.store.journal import Contents, Journal
from raytrack.store.lease import is_held
from raytrack.store.location import JOURNAL, RECORD, SWEEP
from raytrack.store.requests import Requests


class HeldCheckpoint(NamedTuple):
    trial: StoredTrial
    checkpoint: Checkpoint


class StoredSweep:
    """Reads a sweep's trials when it is made: all of them, or those in ``trial_folders``.

    What ``known`` has is not read again.
    """

    def __init__(
        self, folder: Folder, trial_folders: Iterable[str] | None = None, known: overview.Overview | None = None
    ) -> None:
        self.folder = folder
        self.from_overview = known is not None
        if known is None:
            known = overview.Overview(_sweep_events(folder), {})
        events = known.events
        sessions = [event for event in events if isinstance(event, SessionBegan)]
        self.tracked = bool(sessions)
        self.session = SessionBegan(0, {}, {})
        if sessions:
            self.session = sessions[-1]
        self.finished = bool(events) and isinstance(events[-1], StateChanged) and events[-1].state == "finished"
        self.retention = settings.retention_in(self.session)
        self.objectives = settings.objectives_in(self.session)

        names = [name for name in trial_folders or folder.folders() if name != SWEEP]
        if not self.tracked and folder.has(untracked.TRAIN_RUN):
            self.trials = [StoredTrial(folder)]
            self.finished = True
            return
        self.trials = self._read_trials(names, known.trials)
        if self.tracked:
            return

        listed, newest = self._listed
        if not trial_folders:
            self.trials += self._trials_without_folders()
        self.finished = bool(newest) and all(listed[name].state in ("finished", "failed") for name in newest)
        if not self.trials and not snapshots.sessions(folder):
            raise _not_an_experiment(folder, names)

    def _read_trials(self, names: list[str], known: dict[str, StoredTrial]) -> list[StoredTrial]:
        def read(name: str) -> StoredTrial:
            return known.get(name) or StoredTrial(self.folder / name, listed=self._listed_as)

        return [trial for trial in self.folder.each(read, names) if trial.is_trial]

    def _trials_without_folders(self) -> list[StoredTrial]:
        """Make the trials that only Ray's snapshot has.

        Ray makes a trial's folder only when it starts, and a copy of an experiment may leave empty ones out.
        """
        listed, newest = self._listed
        present = {trial.state.trial_id for trial in self.trials} | {trial.folder.name for trial in self.trials}
        missing = [name for name in newest if name not in present and listed[name].trial_id not in present]
        return [StoredTrial(self.folder / name, Contents(), listed=listed.get) for name in missing]

    @classmethod
    def for_leaderboard(cls, folder: Folder, metric: str | None) -> "StoredSweep":
        """Open a sweep only to rank it by ``metric``, or by its own. On a bucket this reads the overview."""
        folders = folder.folders()
        if not folder.is_local:
            known = overview.read(folder, folders, metric)
            if known is not None:
                return cls(folder, folders, known)
        return cls(folder)

    @cached_property
    def _listed(self) -> tuple[dict[str, Listed], list[str]]:
        return listed_trials(self.folder)

    def _listed_as(self, folder_name: str) -> Listed | None:
        """Find what Ray's snapshots say of the trial in a folder."""
        listed, _ = self._listed
        if folder_name in listed:
            return listed[folder_name]
        # Some versions of Ray keep a trial's folder only in a pickle. Its name then holds the trial's id.
        return next((trial for trial in listed.values() if f"_{trial.trial_id}_" in f"{folder_name}_"), None)

    @cached_property
    def by_command(self) -> bool:
        """Whether ``raytrack sweep`` began it, so that advice names the command and no Python."""
        return is_by_command(self.folder)

    @cached_property
    def driver_is_gone(self) -> bool:
        """Whether the sweep is unfinished, and no process is running it."""
        if self.finished:
            return False
        if self.tracked and not snapshots.ran_without_raytrack(self.folder):
            return (self.folder / SWEEP).has("lease") and not is_held(self.folder)  # The first release took none.
        return untracked.is_stale(self.folder)

    @cached_property
    def was_interrupted(self) -> bool:
        """Whether its driver left in good order, as after Ctrl-C. A driver that dies leaves its claim behind."""
        if not (self.driver_is_gone and self.tracked) or snapshots.ran_without_raytrack(self.folder):
            return False
        return not any(name.endswith(".json") for name in (self.folder / SWEEP / "lease").files())

    @cached_property
    def finalists(self) -> list[list[Revalidated]]:
        """The results of each round of ``revalidate``, oldest round first."""
        return settings.finalists(self.folder)

    @property
    def newest_finalists(self) -> list[Revalidated]:
        if not self.finalists:
            return []
        return self.finalists[-1]

    @cached_property
    def winners(self) -> dict[Revalidated, Place]:
        return settings.winners(self.finalists, {trial.folder.name: trial.state for trial in self.trials})

    @cached_property
    def untaken(self) -> list[Added]:
        """The requests to add a trial that no driver has carried out yet."""
        taken = {trial.state.added.trial_id for trial in self.trials if trial.state.added}
        return [request for request in Requests(self.folder).look().additions if request.trial_id not in taken]

    @property
    def unstarted(self) -> int:
        """How many of the searcher's trials have no journal yet."""
        searched = [trial for trial in self.trials if not trial.state.added and trial.state.state != "replaced"]
        return max(0, self.session.trials - len(searched))

    @cached_property
    def pins(self) -> Pins:
        cloned = clone_sources([trial.state for trial in self.trials])
        cloned |= {place_of(request.source): FORKED for request in self.untaken if request.source}
        return Pins(self.session.evaluators, set(self.winners.values()), lambda: cloned)

    def name_of(self, source: Row) -> str:
        """Name the checkpoint that a fork began at, as ``<trial id>/<checkpoint>``."""
        folder_name, checkpoint_name = place_of(source)
        for trial in self.trials:
            if trial.folder.name == folder_name:
                return f"{trial.state.trial_id}/{checkpoint_name}"
        return f"{folder_name}/{checkpoint_name}"

    def committed(self) -> list[HeldCheckpoint]:
        """List the checkpoints in the journals, by trial and oldest first, whatever has become of their files."""
        committed = []
        for trial in self.trials:
            committed += [HeldCheckpoint(trial, checkpoint) for checkpoint in trial.state.checkpoints.values()]
        return committed

    def checked(self) -> list[HeldCheckpoint]:
        """List the committed checkpoints, after comparing each with its manifest."""
        committed = self.committed()
        list(self.folder.each(lambda held: held.trial.files(held.checkpoint), committed))
        return committed

    def whole(self) -> list[TrackedCheckpoint]:
        """List the checkpoints whose files are all there."""
        committed = self.committed()
        verdicts = self.folder.each(lambda held: held.trial.is_whole(held.checkpoint), committed)
        return [_tracked(held) for held, whole in zip(committed, verdicts, strict=True) if whole]

    def history(
        self,
        columns: Sequence[str] | None = None,
        trials: Sequence[StoredTrial] | None = None,
        superseded: bool = False,
    ) -> pa.Table:
        if trials is None:
            trials = self.trials
        tables = self._tables(lambda trial: trial.history(columns), trials)
        if superseded:
            marked = []
            for trial, current in zip(trials, tables, strict=True):
                marked.append(_marked(current, superseded=False))
                marked.append(_marked(trial.superseded(columns), superseded=True))
            tables = marked
        return table.join([part for part in tables if len(part)])

    def outcomes(self, metric: str) -> pa.Table:
        counted = {name for trial in self.trials for name in trial.state.counted}
        if metric == settings.REVALIDATE:
            fresh, _ = settings.fresh_outcomes(self.folder)
            if len(fresh):
                return fresh
        group = outcomes.group_of(metric, counted)
        if group not in counted:
            raise ValueError(f"{self.folder.path} has no outcomes of {metric!r}. {outcomes.advice(metric, counted)}")
        return outcomes.join(self._tables(lambda trial: trial.outcomes(group), self.trials))

    def completions(self, metric: str) -> pa.Table:
        counted = {name for trial in self.trials for name in trial.state.counted}
        group = outcomes.group_of(metric, counted)
        completions = outcomes.join(self._tables(lambda trial: trial.completions(group), self.trials))
        if len(completions):
            return completions
        advice = "Report score_rollouts(..., completions=texts)."
        if counted and group not in counted:
            advice = outcomes.advice(group, counted)
        raise ValueError(f"{self.folder.path} has no completions of {metric!r}. {advice}")

    def _tables(self, read: Callable[[StoredTrial], pa.Table], trials: Sequence[StoredTrial]) -> list[pa.Table]:
        threads = 16
        if self.folder.is_local:
            threads = min(8, os.cpu_count() or 1)  # Arrow decodes Parquet without the GIL.
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(read, trials))


def is_by_command(experiment: Folder) -> bool:
    """Tell whether ``raytrack sweep`` began the sweep in this folder."""
    return (experiment / SWEEP).has(RECORD)


def _not_an_experiment(folder: Folder, names: list[str]) -> FileNotFoundError:
    message = f"{folder.path} is not an experiment's folder."
    experiments = [name for name in names if snapshots.sessions(folder / name)]
    if experiments:
        message += f" These are in it: {', '.join(experiments[:5])}."
    return FileNotFoundError(message)


def _marked(history: pa.Table, superseded: bool) -> pa.Table:
    return history.append_column("superseded", pa.repeat(superseded, len(history)))


def _tracked(held: HeldCheckpoint) -> TrackedCheckpoint:
    trial, checkpoint = held
    return tracked(trial.folder, trial.state.trial_id, checkpoint)


def _sweep_events(folder: Folder) -> list[Event]:
    contents = Journal(folder / SWEEP / JOURNAL).read()
    for problem in contents.damage:
        logger.warning(f"{problem}. It is skipped.")
    return contents.events
