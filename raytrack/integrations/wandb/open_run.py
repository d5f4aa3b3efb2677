"""One trial's run while it is open: the rows and the config that it is sent, and its finish. ``Runs`` holds these."""

from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from raytrack.engine.rows import GLOBAL_STEP, Row
from raytrack.integrations.wandb.records import RunRecord
from raytrack.integrations.wandb.rows import STEP
from raytrack.store.folder import Folder


@dataclass
class Subject:
    """The trial that a run is for. ``rows`` reads all its rows from its journal.

    One that ``may_have_a_run`` reported before it had a record, as an earlier raytrack or Ray's own logger leaves it.
    """

    trial_id: str
    name: str
    folder: Folder
    rows: Callable[[], Sequence[Row]]
    may_have_a_run: bool = False


@dataclass
class OpenRun:
    """Sends a trial's rows to its run in order, and fills any gap from the journal.

    A row's ``number`` is its place among the trial's rows. W&B keeps it as ``_step``, so it knows which it has.
    """

    run: Any  # The client's.
    subject: Subject
    record: RunRecord | None  # None if the run is offline.
    next_row: int
    loggable: Callable[[Row], Row]
    uploads: list[Future[None]] = field(default_factory=list)
    checked_at: float = 0.0  # For whether it has been deleted.
    _sent_config: dict[str, str] = field(default_factory=dict)  # The ``repr`` of each value.
    _has_global_step: bool = False

    def define_steps(self) -> None:
        """Plot against a step metric, which takes rollbacks and late scores. W&B's own step cannot go backwards."""
        self.run.define_metric(STEP, hidden=True)
        self.run.define_metric("*", step_metric=STEP)

    def update_config(self, config: Row) -> None:
        changed = {name: value for name, value in config.items() if self._sent_config.get(name) != repr(value)}
        if changed:
            self._sent_config |= {name: repr(value) for name, value in changed.items()}
            self.run.config.update(self.loggable(changed), allow_val_change=True)

    def catch_up(self, number: int) -> None:
        """Send from the journal the rows before this one that the run lacks."""
        if self.next_row < number:
            for row in self.subject.rows()[self.next_row : number]:
                self.send(self.next_row, row)

    def send(self, number: int | None, row: Row) -> None:
        """Log a row. Without a ``number`` it is in no journal, and goes after the last."""
        if not row:
            return
        self.catch_up(number or 0)
        if GLOBAL_STEP in row and not self._has_global_step:
            self._has_global_step = True
            self.run.define_metric("*", step_metric=GLOBAL_STEP)
        # A run that is ahead of the journal was begun by another logger, and still gets every new row.
        step = max(self.next_row, number or 0)
        self.next_row = step + 1
        self.run.log(self.loggable(row), step=step, commit=True)

    def wait_for_uploads(self) -> bool:
        """Wait until each upload has ended. Returns whether all succeeded."""
        ended = futures.wait(self.uploads).done
        return not any(upload.exception() for upload in ended)
