"""One trial's folder, read from outside the sweep. ``StoredSweep`` has one of these for each trial."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import pyarrow as pa

from raytrack._log import logger
from raytrack.engine import manifests
from raytrack.engine.costs import TimedAttempt, attempts_in
from raytrack.engine.events import Event, Evicted, FoundDamaged
from raytrack.engine.history import History, rows_of
from raytrack.engine.manifests import Files
from raytrack.engine.pins import protect_if_damaged
from raytrack.engine.rows import Row, step_of
from raytrack.engine.trial import Checkpoint, TrialState
from raytrack.results import untracked
from raytrack.results.listed import Listed
from raytrack.store import outcomes, table
from raytrack.store.folder import Folder
from raytrack.store.journal import Contents, Journal
from raytrack.store.location import JOURNAL
from raytrack.store.outcomes import Journalled


class StoredTrial:
    """Made from the ``contents`` of its journal and its ``parquet`` where the caller has them, else from storage.

    For a trial that has no journal, ``listed`` gives what Ray's snapshot says of it.
    """

    def __init__(
        self,
        folder: Folder,
        contents: Contents | None = None,
        parquet: bytes | None = None,
        listed: Callable[[str], Listed | None] = lambda name: None,
    ) -> None:
        self.folder = folder
        self.contents = contents or self._read(brief=True)
        self.tracked = bool(self.contents.events)
        self._parquet = parquet
        self._events = self.contents.events or untracked.events_of(folder, listed)
        self.state = TrialState(self._events)
        self.state.damage += self.contents.damage
        self.state.trial_id = self.state.trial_id or (self.state.last_row or {}).get("trial_id") or folder.name
        protect_if_damaged(self.state)
        self._files: dict[str, Files] = {}
        self.evicted: set[str] = set()  # By a running sweep, since the journal was read.
        self.outcomes_at: dict[tuple[str, Any], pa.Table] = {}  # Those of single steps, by metric and step.

    @property
    def is_trial(self) -> bool:
        return bool(self._events)

    @property
    def has_parquet(self) -> bool:
        """Whether the Parquet file has all of the trial's history."""
        return self.contents.brief and not self.contents.rows_added and self.state.last_row is not None

    @cached_property
    def rows(self) -> list[Row]:
        return rows_of(self.all_events())

    @cached_property
    def attempts(self) -> list[TimedAttempt]:
        return attempts_in(self.all_events())

    def files(self, checkpoint: Checkpoint) -> Files:
        """List what storage holds of a checkpoint. If that is not its manifest, it is marked as damaged."""
        name = checkpoint.name
        if name in self._files:
            return self._files[name]
        files = (self.folder / name).sizes()
        damage = manifests.damage(checkpoint.files, files)
        if damage:
            self.state.apply(FoundDamaged(name, damage))
            if self.tracked and name not in self.evicted:
                # A running sweep may have deleted it since the journal was read.
                self.evicted |= {event.name for event in self._read(brief=True).events if isinstance(event, Evicted)}
            if name in self.evicted:
                files = {}
        self._files[name] = files
        return files

    def is_whole(self, checkpoint: Checkpoint) -> bool:
        """Tell whether a checkpoint can be used, and warn once if it is damaged."""
        is_first_look = checkpoint.name not in self._files
        if self.files(checkpoint) and checkpoint.damage and is_first_look:
            logger.warning(f"{self.folder.path}/{checkpoint.name} is damaged, and is left out: {checkpoint.damage}.")
        return checkpoint.usable

    def history(self, columns: Sequence[str] | None = None) -> pa.Table:
        if self.has_parquet:
            try:
                return table.read(self._parquet or self.folder.read(table.HISTORY), columns)
            except (OSError, pa.ArrowException) as error:
                logger.warning(f"Reading the journal in place of {self.folder.path}/{table.HISTORY}: {error}")
        return self._table(rows_of(self.all_events()), columns)

    def outcomes(self, metric: str, step: Any = None, checkpoint: str | None = None) -> pa.Table:
        """Read the outcomes of one step, or of all that stand.

        A ``checkpoint`` has its own even if its step has been redone.
        """
        if metric not in self.state.counted:
            return outcomes.join([])
        if self._is_left_behind(checkpoint):
            return outcomes.join(self._journalled(checkpoint).tables(metric))
        if step is None:
            return self._outcomes(metric, None)
        if (metric, step) not in self.outcomes_at:
            self.outcomes_at[metric, step] = self._outcomes(metric, step)
        return self.outcomes_at[metric, step]

    def completions(self, metric: str, step: Any = None, checkpoint: str | None = None) -> pa.Table:
        """Read the completions, as ``outcomes`` does. Only the journal has them: a copy would double their size."""
        if metric not in self.state.counted:
            return outcomes.join([])
        if not self._is_left_behind(checkpoint):
            checkpoint = None
        return outcomes.join(self._journalled(checkpoint).completions(metric, step))

    def superseded(self, columns: Sequence[str] | None = None) -> pa.Table:
        """Read the rows that a restore rolled back."""
        return self._table(sorted(rows_of(self.all_events(), superseded=True), key=step_of), columns)

    def all_events(self) -> list[Event]:
        """Read the whole journal, where only its summary has been read so far."""
        if self.contents.brief:
            return self._read(brief=False).events
        return self._events

    def _is_left_behind(self, checkpoint_name: str | None) -> bool:
        checkpoint = self.state.checkpoints.get(checkpoint_name or "")
        return checkpoint is not None and bool(checkpoint.left_behind)

    def _outcomes(self, metric: str, step: Any) -> pa.Table:
        if self.has_parquet:
            try:
                return outcomes.read(self.folder.read(outcomes.file_name(metric)), step)
            except (OSError, pa.ArrowException) as error:
                logger.warning(f"Reading the journal in place of the outcomes in {self.folder.path}: {error}")
        return outcomes.join(self._journalled(None).tables(metric, step))

    def _journalled(self, checkpoint: str | None) -> Journalled:
        events = self.all_events()
        return Journalled(self.state.trial_id, History(events).outcomes(events, checkpoint))

    def _table(self, rows: list[Row], columns: Sequence[str] | None) -> pa.Table:
        history = table.from_rows(self.state.trial_id, rows)
        if columns is None:
            return history
        return history.select(table.chosen(history.column_names, columns))

    def _read(self, brief: bool) -> Contents:
        contents = Journal(self.folder / JOURNAL).read(brief)
        for problem in contents.damage:
            logger.warning(f"{problem}. It is skipped.")
        return contents
