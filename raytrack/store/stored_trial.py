"""One trial's folder, read from outside the sweep."""

from collections.abc import Sequence
from functools import cached_property

import pyarrow as pa

from raytrack._log import logger
from raytrack.store import plain_ray, table
from raytrack.store.folder import Folder
from raytrack.store.journal import Contents, Journal
from raytrack.store.records import Event
from raytrack.store.trial_log import JOURNAL, Row, Saved, TrialLog, step_of


class StoredTrial:
    """``log`` may lack all rows but the last; ``whole`` has them all."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._contents = self._read(brief=True)
        self.damaged = bool(self._contents.damage)
        self.tracked = bool(self._contents.events)
        self.log = TrialLog(self._contents.events or self._plain_events())
        self.log.trial_id = self.log.trial_id or (self.log.last_row or {}).get("trial_id") or folder.name

    @property
    def is_trial(self) -> bool:
        return self.tracked or self.log.last_row is not None or bool(self.log.saved)

    @cached_property
    def whole(self) -> TrialLog:
        return TrialLog(self._read(brief=False).events) if self._contents.brief else self.log

    @cached_property
    def existing(self) -> list[Saved]:
        present = set(plain_ray.checkpoint_folders(self.folder)) if self.log.saved else set()
        return [saved for name, saved in self.log.saved.items() if name in present and saved.resumable]

    def history(self, columns: Sequence[str] | None = None) -> pa.Table:
        stale = any(event["event"] in ("start", "row", "evaluation") for event in self._contents.added)
        if self._contents.brief and not stale and self.log.last_row is not None:
            try:
                return table.read(self.folder, columns)
            except (OSError, pa.ArrowException) as error:
                logger.warning(f"Reading the journal in place of {self.folder.path}/{table.HISTORY}: {error}")
        return self._table(self.whole.rows, columns)

    def superseded(self, columns: Sequence[str] | None = None) -> pa.Table:
        return self._table(sorted(self.whole.superseded, key=step_of), columns)

    def _table(self, rows: list[Row], columns: Sequence[str] | None) -> pa.Table:
        found = table.from_rows(self.log.trial_id, rows)
        return found if columns is None else found.select(table.chosen(found.column_names, columns))

    def _read(self, brief: bool) -> Contents:
        contents = Journal(self.folder / JOURNAL).read(brief)
        for problem in contents.damage:
            logger.warning(f"{problem}. It is skipped.")
        return contents

    def _plain_events(self) -> list[Event]:
        rows = plain_ray.read_results(self.folder)
        return plain_ray.events_for(self.folder, TrialLog(), rows, {})
