"""The reports of this loop that have not gone yet, and the ranks' agreement on which go next.

Each call of ``session.report`` is one exchange, whatever is ready, so the ranks' collectives always pair up. In it a
rank sends its parts of the reports that its GPU has finished since the last one. A report goes once every rank's part
has come, which all ranks learn in the same exchange.
"""

import threading
from collections import deque
from typing import Any, NamedTuple

from raytrack._ranks import Ranks, RanksApart, gather
from raytrack.session import destinations
from raytrack.session.held import HeldReport, Part
from raytrack.session.prompts import Answer


class _Message(NamedTuple):
    parts: list[Part]
    behind: bool  # This rank has reports that are not ready.
    urgent: bool  # It needs all reports to go now.
    stopping: bool
    ending: bool
    save_due: bool  # Rank 0 has news for ``should_save``.


class Backlog(threading.local):
    """Ray runs each attempt at a trial on a new thread, even in a reused actor."""

    def __init__(self) -> None:
        self._ranks: Ranks | None = None
        self._unready: deque[HeldReport] = deque()
        self._exchanged: deque[HeldReport] = deque()
        self._parts: dict[int, deque[Part]] = {}
        self._busy = False

    def add(self, report: HeldReport, ranks: Ranks | None, urgent: bool) -> dict[str, Any] | None:
        """Send what can go, and return the metrics of the last report that went."""
        if ranks is not self._ranks:
            self.flush()
            self._ranks, self._parts = ranks, {}
        self._unready.append(report)
        return self._advance(urgent, ending=False)

    def flush(self) -> None:
        """Wait for the GPU and send everything. Every rank has as many reports left, so all or none exchange."""
        if (self._unready or self._exchanged) and not self._busy:
            self._advance(urgent=True, ending=True)

    def _advance(self, urgent: bool, ending: bool) -> dict[str, Any] | None:
        self._busy, sent = True, None
        try:
            messages = self._exchange(urgent, ending)
            if any(message.urgent for message in messages) and any(message.behind for message in messages):
                self._exchange(True, ending)
            while messages and all(self._parts.values()):
                parts = [parts.popleft() for parts in self._parts.values()]
                sent = self._exchanged.popleft().send(parts, self._ranks)
        except BaseException:
            # What is left could name a checkpoint folder that the loop is about to remove.
            self._unready, self._exchanged, self._parts = deque(), deque(), {}
            raise
        finally:
            self._busy = False
        return sent

    def _exchange(self, urgent: bool, ending: bool) -> list[_Message]:
        parts = []
        while self._unready and (urgent or self._unready[0].ready()):
            parts.append(self._unready[0].part())
            self._exchanged.append(self._unready.popleft())
        worker = destinations.worker
        prompts = (self._unready or self._exchanged)[-1].attempt.prompts
        due = self._ranks is not None and prompts.due()
        messages = gather(
            self._ranks,
            _Message(parts, bool(self._unready), urgent, bool(worker and worker.told_to_stop()), ending, due),
        )
        if any(isinstance(message, Answer) for message in messages):
            raise RanksApart("every rank must call session.should_save, and at the same points in its loop")
        if messages[0] is not None and messages[0].save_due:
            prompts.agree_next_time()
        if worker:
            if ending and not all(message.ending for message in messages):
                return []  # A rank reports on after this one's loop has ended, and raises the error itself.
            worker.check([None if message is None or message.ending != ending else message for message in messages])
        for rank, message in enumerate(messages):
            self._parts.setdefault(rank, deque()).extend(message.parts)
        return messages


backlog = Backlog()


def send_held_reports() -> None:
    """Call it on the loop's thread, on every rank, when the loop's function has returned."""
    backlog.flush()
