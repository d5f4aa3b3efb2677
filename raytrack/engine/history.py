"""Which of a trial's reports still stand, after its restores. Readers, compaction and ``costs.py`` ask it."""

from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import Any

from raytrack.engine.events import Committed, Counted, Event, Reported, SaveBegan, Scored, Started
from raytrack.engine.rows import Row, step_of
from raytrack.metrics.shape import merged


class History:
    """Knows a trial's reports by their position among all its reports, and holds none.

    So a long trial is read twice and never kept in memory.
    """

    def __init__(self, events: Iterable[Event] = ()) -> None:
        self._count = 0
        self._standing = array("q")  # The positions of the reports that stand.
        self._steps = array("d")  # Ray's step of each of those.
        self._saved_at: dict[str, int] = {}  # By checkpoint: the position of its report.
        self._late: dict[int, Row] = {}  # By position: the metrics that came after that report.
        for event in events:
            self.apply(event)

    def __len__(self) -> int:
        return len(self._standing)

    def apply(self, event: Event) -> None:
        match event:
            case Reported():
                self._standing.append(self._count)
                self._steps.append(step_of(event.metrics))
                self._count += 1
            case Started():
                while self._steps and self._steps[-1] > event.step:
                    self._steps.pop()
                    self._standing.pop()
            case Committed():
                self._find_report_of(event)
            case SaveBegan() if self._standing:  # A late score has a row to join even if the save fails.
                self._saved_at[event.name] = self._standing[-1]
            case Scored() if event.name in self._saved_at:
                position = self._saved_at[event.name]
                self._late[position] = merged(self._late.get(position, {}), event.metrics)

    def stands(self, position: int) -> bool:
        """Tell whether no restore has rolled back the report at this position."""
        index = bisect_left(self._standing, position)
        return index < len(self._standing) and self._standing[index] == position

    def rows(self, events: Iterable[Event], superseded: bool = False) -> Iterator[Row]:
        """Read the same ``events`` again, and yield the rows that stand, or those that a restore rolled back."""
        config: Row = {}
        position = 0
        for event in events:
            if isinstance(event, Reported):
                if self.stands(position) != superseded:
                    row = {**event.metrics, "config": config}
                    if position in self._late:
                        row = merged(row, self._late[position])
                    yield row
                position += 1
            elif isinstance(event, Started):
                config = event.config

    def outcomes(self, events: Iterable[Event], saved: str | None = None) -> Iterator[tuple[Counted, Any, bool]]:
        """Read the same ``events`` again, and yield each ``Counted``, its row's step, and whether it is wanted.

        Those of the rows that stand are wanted. With ``saved``, only those of that checkpoint's row are, even if a
        restore has rolled it back. One that is not wanted comes with no step.
        """
        steps = []
        for event in events:
            if isinstance(event, Reported):
                steps.append(step_of(event.metrics))
            elif isinstance(event, Counted):
                position = len(steps) - 1
                if event.name:
                    position = self._saved_at.get(event.name, -1)
                if self._is_wanted(position, saved):
                    yield event, steps[position], True
                else:
                    yield event, None, False

    def _is_wanted(self, position: int, saved: str | None) -> bool:
        if saved is None:
            return self.stands(position)
        return position == self._saved_at.get(saved)

    def _find_report_of(self, commit: Committed) -> None:
        """Tie a checkpoint to the standing report of its step, or to none if there is no such report."""
        self._saved_at.pop(commit.name, None)
        step = step_of(commit.metrics)
        for index in reversed(range(len(self._steps))):
            if self._steps[index] == step:
                self._saved_at[commit.name] = self._standing[index]
            if self._steps[index] <= step:
                return


def rows_of(events: list[Event], superseded: bool = False) -> list[Row]:
    """List the rows of a trial whose events are all in memory."""
    return list(History(events).rows(events, superseded))
