"""The trial's view of its program during one attempt: the reports that pass through, and the notes that it leaves."""

import math
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from raytrack.command.process.endings import Member
from raytrack.engine.mailbox import Note
from raytrack.inside import notes
from raytrack.inside.wandb_rows import without_steps
from raytrack.integrations.huggingface import vllm_server
from raytrack.metrics.lookup import MISSING, find
from raytrack.session.lazy_checkpoint import LazyCheckpoint
from raytrack.session.links import Link
from raytrack.session.remote import pickled

_POLL_SECONDS = 0.02


class Witness:
    """A link to the trial that also turns the program's W&B rows into reports.

    Where a trainer or ``session.report`` makes the rows, what is logged after the last of them joins the last
    checkpoint. So does the run's summary. ``check`` is called once, before anything that could win is reported, and
    returns what makes the sweep pointless, if anything does. ``on_note`` gets the notes that are to be stored.
    """

    def __init__(
        self, link: Link, scratch: Path, check: Callable[["Witness"], str | None], on_note: Callable[[Any], None]
    ) -> None:
        self.members: dict[int, Member] = {}
        self.settings: dict[str, Any] = {}
        self.reads_wandb_config = False
        self.has_reported = False
        self.made_last_report = False  # Its trainer has said that no step follows.
        self._has_scored = False  # In this attempt.
        self.vllm_servers = vllm_server.Claims()
        self.problem: str | None = None  # What ``check`` found.
        self._link, self._check, self._on_note = link, check, on_note
        self._reader = notes.Reader(scratch)
        self._reading, self._checking = threading.Lock(), threading.Lock()
        self._metric = link.brief and link.brief.keeping.objective.metric
        self._is_checked = link.checkpoint() is not None  # Its first attempt was.
        self._makes_own_rows = link.checkpoint() is not None
        self._last_saved_step = link.brief.resumed[0] if link.brief and link.brief.resumed else None
        self._names: set[str] = set()  # Of all that has been reported.
        self._scores: set[float] = set(link.brief.keeping.scores if link.brief else ())
        self._rows: deque[dict[str, Any]] = deque()
        self._held_rows: list[dict[str, Any]] = []
        self._summary: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._link, name)

    def checkpoint(self) -> LazyCheckpoint | None:
        checkpoint = self._link.checkpoint()
        if checkpoint is None:
            return None
        return LazyCheckpoint(checkpoint.path, checkpoint.filesystem, pickled(checkpoint))

    def deliver(self, metrics: dict[str, Any], note: Note) -> None:
        """Take a report of ``session.report``."""
        if not self._is_checked or not self._makes_own_rows:
            self.read_notes()
        self._makes_own_rows = True
        self._held_rows = []
        self.made_last_report = note.last
        if note.name and note.step is not None:
            self._last_saved_step = note.step
        self._report(metrics, note)

    def claim_vllm_server(self, url: str) -> bool:
        return self.vllm_servers.take(url)

    def has_result(self) -> bool:
        """Tell whether the program has given the sweep's metric, though perhaps only for ``conclude`` to report."""
        self.read_notes()
        left = [*self._rows.copy(), *self._held_rows, self._summary]
        if not self._metric:
            return self.has_reported or any(left)
        if self._has_scored or (self.made_last_report and self._scores):
            return True
        return any(find(self._metric, row) is not MISSING for row in left)

    def follow(self, exited: threading.Event) -> None:
        """Report the W&B rows as they come, until the program has ``exited`` and none is left."""
        has_exited = False
        while not has_exited:
            has_exited = exited.wait(_POLL_SECONDS)
            self.read_notes()
            while self._rows:
                self._report(self._rows.popleft(), Note(may_save=False))
                if not self._link.goes_on(None):
                    return

    def conclude(self) -> None:
        """Report what was left to the end of a program that has ended well."""
        if self._makes_own_rows:
            late = {name: value for row in self._held_rows for name, value in row.items()} | self._summary
            # A test after training often has the names of the validations, and must not replace the last one.
            late = {name: value for name, value in without_steps(late).items() if not self._was_reported(name)}
            if late and self._last_saved_step is not None:
                self._report(late, Note(step=self._last_saved_step))
        else:
            for row in self._held_rows:
                self._report(row, Note())
            if news := {name: value for name, value in self._summary.items() if self._is_news(name, value)}:
                self._report(news, Note())
        if self.has_reported:
            self._check_once()
        self._link.goes_on(None)

    def read_notes(self) -> None:
        with self._reading:
            for note in self._reader.new_notes():
                self._take(note)

    def _take(self, note: notes.Note) -> None:
        match note:
            case notes.Joined():
                self.members[note.pid] = Member(note)
            case notes.Looked():
                self.members[note.pid].looked = True
            case notes.Reported():
                self.members[note.pid].reported = True
            case notes.Settings():
                self.settings = note.values
            case notes.ConfigRead():
                self.reads_wandb_config = True
            case notes.Logged() if note.held or self._makes_own_rows:
                self._held_rows.append(note.metrics)
            case notes.Logged():
                self._rows.append(note.metrics)
            case notes.Summary():
                self._summary |= note.metrics
            case notes.RunBegan() | notes.StopPressed() | notes.SharedOutput():
                self._on_note(note)

    def _report(self, metrics: dict[str, Any], note: Note) -> None:
        score = find(self._metric, metrics) if self._metric else MISSING
        if score is not MISSING:
            self._has_scored = True
        # A script may log something before it reads its parameters. A trainer has them all by its first step.
        if score is not MISSING or note.name or self.settings:
            self._check_once()
        if self.problem:
            return
        self.has_reported = True
        self._names.update(metrics)
        if isinstance(score, int | float) and not math.isnan(score):
            self._scores.add(score)
        self._link.deliver(metrics, note)

    def _check_once(self) -> None:
        with self._checking:
            if not self._is_checked:
                self._is_checked = True
                self.problem = self._check(self)

    def _was_reported(self, name: str) -> bool:
        return name in self._names or (name == self._metric and bool(self._scores))

    def _is_news(self, name: str, value: Any) -> bool:
        """A summary mostly repeats what was logged. W&B would rank by a score that is only there, though."""
        if name == self._metric:
            return value not in self._scores
        return name not in self._names
