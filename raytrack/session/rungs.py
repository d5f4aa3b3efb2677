"""Make one report of a rung's checkpoint and the score that its loop gives next. ``HomeLink`` asks here.

Tune can hold a trial only at a report. If the checkpoint of a rung went without its score, Tune would have to let the
loop go on, and the trial could next wait only at its next checkpoint. So that report waits for the loop's next one.
Its save is written meanwhile.
"""

from dataclasses import dataclass, replace
from typing import Any

from raytrack.engine.late_scores import without_repeated_timers
from raytrack.engine.mailbox import Brief, Note
from raytrack.engine.rows import BEFORE_TRAINING
from raytrack.metrics.lookup import score
from raytrack.metrics.shape import merged


@dataclass(frozen=True)
class RungReport:
    """The report of a rung's checkpoint, while it waits for its score."""

    metrics: dict[str, Any]
    note: Note

    def with_score(self, metrics: dict[str, Any], note: Note) -> "RungReport":
        """Join the loop's later report of the same step. The timings of the step itself stay."""
        later = without_repeated_timers(metrics, self.metrics)
        joined_note = replace(
            self.note,
            scored_later=False,
            validating=self.note.validating + note.validating,
            last=self.note.last or note.last,
        )
        return RungReport(merged(self.metrics, later), joined_note)


class Rungs:
    """Follows an attempt's reports, counting as its scheduler does."""

    def __init__(self, plan: dict[str, Any] | None, brief: Brief | None) -> None:
        self._ahead: list[float] = []
        self._time_attr = ""
        self._t = 0.0
        if plan and brief:
            self._time_attr = plan["time_attr"]
            self._t = brief.t or 0.0
            # The last is the trial's end, where the driver itself waits for the score.
            self._ahead = [rung for rung in plan.get("at", ())[:-1] if rung > self._t]

    def awaits_score(self, metrics: dict[str, Any], note: Note) -> bool:
        """Take each row in turn, and say whether it is a rung's first checkpoint, with its score still to come."""
        if not self._ahead:
            return False
        if self._time_attr != "training_iteration":
            self._t = score(self._time_attr, metrics) or self._t
        elif not metrics.get(BEFORE_TRAINING):
            self._t += 1
        if note.name is None or self._t < self._ahead[0]:
            return False
        self._ahead = [rung for rung in self._ahead if rung > self._t]
        return note.scored_later and not note.last
