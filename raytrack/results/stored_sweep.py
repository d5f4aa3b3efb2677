"""A sweep as it stands in storage. ``Experiment``, the commands and ``revalidate`` all read it through this."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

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

Held = tuple[StoredTrial, Checkpoint]


class StoredSweep:
    """``known`` has the sweep's events and some of its trials, where the caller has them already."""

    def __init__(
        self,
        folder: Folder,
        trial_folders: Iterable[str] | None = None,
        known: tuple[list[Event], dict[str, StoredTrial]] | None = None,
    ) -> None:
        self.folder = folder
        self.from_overview = known is not None
        events, trials = known or (_sweep_events(folder), {})
        sessions = [event for event in events if isinstance(event, SessionBegan)]
        self.tracked = bool(sessions)
        self.session = sessions[-1] if sessions else SessionBegan(0, {}, {})
        self.finished = bool(events) and isinstance(events[-1], StateChanged) and events[-1].state == "finished"
        self.retention = settings.retention_in(self.session)
        self.objectives = settings.objectives_in(self.session)
        keys = [name for name in trial_folders or folder.folders() if name != SWEEP]
        if not sessions and folder.has(untracked.TRAIN_RUN):
            self.trials, self.finished = [StoredTrial(folder)], True
            return
        found = folder.each(lambda key: trials.get(key) or StoredTrial(folder / key, listed=self._listed_as), keys)
        self.trials = [trial for trial in found if trial.is_trial]
        if not sessions:
            # Ray makes a trial's folder only when it starts, and a copy of an experiment may leave empty ones out.
            listed, newest = self._listed
            ids = {name for trial in self.trials for name in (trial.state.trial_id, trial.folder.name)}
            unmade = [] if trial_folders else [key for key in newest if ids.isdisjoint([key, listed[key].trial_id])]
            self.trials += [StoredTrial(folder / key, Contents(), listed=listed.get) for key in unmade]
            self.finished = bool(newest) and {listed[key].state for key in newest} <= {"finished", "failed"}
        if not (self.trials or sessions or snapshots.sessions(folder)):
            inside = [key for key in keys if snapshots.sessions(folder / key)]
            hint = f" These are in it: {', '.join(inside[:5])}." if inside else ""
            raise FileNotFoundError(f"{folder.path} is not an experiment's folder.{hint}")

    @classmethod
    def for_leaderboard(cls, folder: Folder, metric: str | None) -> "StoredSweep":
        """Fit only to rank the trials by ``metric``, or by the sweep's own."""
        folders = folder.folders()
        known = None if folder.is_local else overview.read(folder, folders, metric)
        return cls(folder, known and folders, known)

    @cached_property
    def _listed(self) -> tuple[dict[str, Listed], list[str]]:
        return listed_trials(self.folder)

    def _listed_as(self, key: str) -> Listed | None:
        """Some versions of Ray keep a trial's folder only in a pickle. Its name then holds the trial's id."""
        listed = self._listed[0]
        return listed.get(key) or next((one for one in listed.values() if f"_{one.trial_id}_" in f"{key}_"), None)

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
    def finalists(self) -> list[list[Revalidated]]:
        return settings.finalists(self.folder)

    @cached_property
    def winners(self) -> dict[Revalidated, Place]:
        return settings.winners(self.finalists, {trial.folder.name: trial.state for trial in self.trials})

    @cached_property
    def untaken(self) -> list[Added]:
        """The requests to add a trial that no driver has carried out yet."""
        taken = {trial.state.added.trial_id for trial in self.trials if trial.state.added}
        return [one for one in Requests(self.folder).look().additions if one.trial_id not in taken]

    @property
    def unstarted(self) -> int:
        """How many of the searcher's trials have no journal yet."""
        searched = [one.state for one in self.trials if not one.state.added and one.state.state != "replaced"]
        return max(0, self.session.trials - len(searched))

    @cached_property
    def pins(self) -> Pins:
        cloned = clone_sources([trial.state for trial in self.trials])
        cloned |= {place_of(one.source): FORKED for one in self.untaken if one.source}
        return Pins(self.session.evaluators, set(self.winners.values()), lambda: cloned)

    def name_of(self, source: Row) -> str:
        """A fork's checkpoint, as its trial's id and its own name."""
        key, name = place_of(source)
        return f"{next((one.state.trial_id for one in self.trials if one.folder.name == key), key)}/{name}"

    def committed(self) -> list[Held]:
        """Every checkpoint that the journals hold, by trial and oldest first, whatever has become of its files."""
        return [(trial, checkpoint) for trial in self.trials for checkpoint in trial.state.checkpoints.values()]

    def checked(self) -> list[Held]:
        """The same, each compared with its manifest."""
        everything = self.committed()
        list(self.folder.each(lambda held: held[0].files(held[1]), everything))
        return everything

    def whole(self) -> list[TrackedCheckpoint]:
        everything = self.committed()
        verdicts = self.folder.each(lambda held: held[0].is_whole(held[1]), everything)
        return [_tracked(held) for held, whole in zip(everything, verdicts, strict=True) if whole]

    def history(
        self,
        columns: Sequence[str] | None = None,
        trials: Sequence[StoredTrial] | None = None,
        superseded: bool = False,
    ) -> pa.Table:
        chosen = self.trials if trials is None else trials
        tables = self._tables(lambda trial: trial.history(columns), chosen)
        if superseded:
            old = [trial.superseded(columns) for trial in chosen]
            tables = [
                part.append_column("superseded", pa.repeat(flag, len(part)))
                for pair in zip(tables, old, strict=True)
                for part, flag in zip(pair, (False, True), strict=True)
            ]
        return table.join([part for part in tables if len(part)])

    def outcomes(self, metric: str) -> pa.Table:
        counted = {name for trial in self.trials for name in trial.state.counted}
        if metric == settings.REVALIDATE and len(fresh := settings.fresh_outcomes(self.folder)[0]):
            return fresh
        if (group := outcomes.group_of(metric, counted)) not in counted:
            raise ValueError(f"{self.folder.path} has no outcomes of {metric!r}. {outcomes.advice(metric, counted)}")
        return outcomes.join(self._tables(lambda trial: trial.outcomes(group), self.trials))

    def completions(self, metric: str) -> pa.Table:
        counted = {name for trial in self.trials for name in trial.state.counted}
        group = outcomes.group_of(metric, counted)
        if len(found := outcomes.join(self._tables(lambda trial: trial.completions(group), self.trials))):
            return found
        other = counted and group not in counted
        advice = outcomes.advice(group, counted) if other else "Report score_rollouts(..., completions=texts)."
        raise ValueError(f"{self.folder.path} has no completions of {metric!r}. {advice}")

    def _tables(self, read: Callable[[StoredTrial], pa.Table], trials: Sequence[StoredTrial]) -> list[pa.Table]:
        # Arrow decodes Parquet without the GIL.
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1) if self.folder.is_local else 16) as pool:
            return list(pool.map(read, trials))


def is_by_command(experiment: Folder) -> bool:
    return (experiment / SWEEP).has(RECORD)


def _tracked(held: Held) -> TrackedCheckpoint:
    trial, checkpoint = held
    return tracked(trial.folder, trial.state.trial_id, checkpoint)


def _sweep_events(folder: Folder) -> list[Event]:
    contents = Journal(folder / SWEEP / JOURNAL).read()
    for problem in contents.damage:
        logger.warning(f"{problem}. It is skipped.")
    return contents.events
