"""Tell a late score from a new row, by the ``step=`` of each report. ``HomeLink`` and ``SavePrompts`` ask here.

A report for a step that has been saved usually brings that checkpoint's score. But a loop's count may also begin again,
at each epoch for example, and then the same step is a new row.
"""

from collections.abc import Collection
from dataclasses import dataclass

from raytrack.engine.mailbox import Brief


@dataclass
class _SavedStep:
    checkpoint: str
    awaits_score: bool


class SavedSteps:
    """The steps at which one attempt has saved, and the one that it resumed from."""

    def __init__(self, brief: Brief | None) -> None:
        self._saved: dict[int, _SavedStep] = {}
        self._last_step = 0
        self._first_names: set[str] | None = None  # The metrics of the first row after step 0.
        if brief and brief.resumed:
            step, checkpoint = brief.resumed
            self._saved[step] = _SavedStep(checkpoint, awaits_score=False)
            self._last_step = step

    def joins(self, step: int | None, names: Collection[str], save: str | None, scored_later: bool) -> str | None:
        """Return the checkpoint that a report joins, or ``None`` for a row of its own. Call it for each report in turn.

        ``names`` are the report's metrics, and ``save`` is the name of its checkpoint, if it has one.
        """
        if step is None:
            return None
        # A count that begins again goes back, and saves or reports what it did at first.
        begins_again = step < self._last_step and (bool(save) or set(names) == self._first_names)
        saved = self._saved.get(step)
        if saved and not save and (saved.awaits_score or not begins_again):
            saved.awaits_score = False
            return saved.checkpoint
        if begins_again:
            self._go_back_to(step)
        elif step > self._last_step:
            self._last_step = step
        if step and self._first_names is None:
            self._first_names = set(names)
        if save:
            self._saved[step] = _SavedStep(save, scored_later)
        return None

    def _go_back_to(self, first_step: int) -> None:
        """Forget the saves from this step on, apart from those whose score is still to come."""
        self._saved = {step: saved for step, saved in self._saved.items() if step < first_step or saved.awaits_score}
        self._last_step = first_step
