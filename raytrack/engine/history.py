"""Which of a trial's reports still stand, after its restores."""

from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import Any

from raytrack.engine.events import Committed, Counted, Event, Reported, SaveBegan, Scored, Started
from raytrack.engine.rows import Row, step_of
from raytrack.metrics.shape import merged


class History:
    """Knows reports by their position, and holds none. So a long trial is read twice and never kept in memory."""

    def __init__(self, events: Iterable[Event] = ()) -> None:
        self._count = 0
        self._standing, self._steps = array("q"), array("d")
        self._saved_at: dict[str, int] = {}
        self._late: dict[int, Row] = {}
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
                step = step_of(event.metrics)
                at = next((at for at in reversed(range(len(self))) if self._steps[at] <= step), None)
                self._saved_at.pop(event.name, None)
                if at is not None and self._steps[at] == step:
                    self._saved_at[event.name] = self._standing[at]
            case SaveBegan() if self._standing:  # A late score has a row to join even if the save fails.
                self._saved_at[event.name] = self._standing[-1]
            case Scored() if (position := self._saved_at.get(event.name)) is not None:
                self._late[position] = merged(self._late.get(position, {}), event.metrics)

    def stands(self, position: int) -> bool:
        at = bisect_left(self._standing, position)
        return at < len(self._standing) and self._standing[at] == position

    def rows(self, events: Iterable[Event], superseded: bool = False) -> Iterator[Row]:
        """From the same ``events`` again: the rows that stand, or those that a restore rolled back."""
        config: Row = {}
        position = 0
        for event in events:
            if isinstance(event, Reported):
                if self.stands(position) != superseded:
                    row = {**event.metrics, "config": config}
                    yield merged(row, self._late[position]) if position in self._late else row
                position += 1
            elif isinstance(event, Started):
                config = event.config

    def outcomes(self, events: Iterable[Event], saved: str | None = None) -> Iterator[tuple[Counted, Any, bool]]:
        """From the same ``events`` again: each with its row's step, and whether that row stands.

        With ``saved``, whether it is the row of that checkpoint, even if a restore has rolled it back.
        """
        steps: list[Any] = []
        for event in events:
            if isinstance(event, Reported):
                steps.append(step_of(event.metrics))
            elif isinstance(event, Counted):
                position = self._saved_at.get(event.name, -1) if event.name else len(steps) - 1
                wanted = self.stands(position) if saved is None else position == self._saved_at.get(saved)
                yield event, steps[position] if wanted else None, wanted


def rows_of(events: list[Event], superseded: bool = False) -> list[Row]:
    return list(History(events).rows(events, superseded))
