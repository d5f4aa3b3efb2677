"""The reports of a loop that have not gone yet, and the ranks' agreement on which go next.

Each call of ``session.report`` is one exchange, whatever is ready, so the ranks' collectives always pair up. In it a
rank sends its parts of the reports that its GPU has finished since the last one. A report goes once every rank's part
has come, which all ranks learn in the same exchange.
"""

from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from raytrack._ranks import Ranks, RanksApart, gather
from raytrack.engine.mailbox import Note
from raytrack.metrics.later import Later
from raytrack.metrics.plain import plain
from raytrack.session.checkpoints import Save
from raytrack.session.prompts import Answer, SavePrompts
from raytrack.timing.reporting import Reporter
from raytrack.timing.timings import Timings


class Part(NamedTuple):
    """What one rank brings to a report."""

    metrics: dict[str, Any]
    timings: Timings | None
    saves: str | None  # "state" or "folder".
    step: int | None
    scored_later: bool


class HeldReport:
    """Making one copies the metrics, and never waits for the GPU."""

    def __init__(self, metrics: Mapping[str, Any], note: Note, save: Save | None, reporter: Reporter | None) -> None:
        self._pending: list[Later] = []
        self._metrics = plain(metrics, self._pending)
        self.note, self.save, self.reporter = note, save, reporter
        self._late = False

    def ready(self) -> bool:
        ready = (self.reporter is None or self.reporter.ready()) and all(value.ready() for value in self._pending)
        self._late |= not ready
        return ready

    def part(self) -> Part:
        """Waits for the GPU unless it is ``ready``."""
        timings = self.reporter.timings() if self.reporter else None
        try:
            metrics = plain(self._metrics) if self._pending else self._metrics
        except ValueError as error:
            if not self._late:
                raise
            raise ValueError(f"in a report that wait=False held back: {error}") from error
        saves = None if self.save is None else "state" if self.save.is_state else "folder"
        return Part(metrics, timings, saves, self.note.step, bool(self.save and self.save.scored_later))


class Sender(Protocol):
    prompts: SavePrompts

    def send(self, held: HeldReport, parts: list[Part], ranks: Ranks | None) -> dict[str, Any]: ...

    def is_stopped(self) -> bool: ...

    def end(self) -> None: ...


class _Message(NamedTuple):
    parts: list[Part]
    behind: bool  # This rank has reports that are not ready.
    urgent: bool  # It needs all reports to go now.
    stopped: bool
    ending: bool
    save_due: bool  # Rank 0 has news for ``should_save``.


class Backlog:
    def __init__(self, sender: Sender) -> None:
        self._sender = sender
        self._ranks: Ranks | None = None
        self._unready: deque[HeldReport] = deque()
        self._exchanged: deque[HeldReport] = deque()
        self._parts: dict[int, deque[Part]] = {}
        self._busy, self._sent = False, 0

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
                sent = self._sender.send(self._exchanged.popleft(), parts, self._ranks)
                self._sent += 1
        except BaseException:
            # What is left could name a checkpoint folder that the loop is about to remove.
            self._unready, self._exchanged, self._parts = deque(), deque(), {}
            raise
        finally:
            self._busy = False
        return sent

    def _exchange(self, urgent: bool, ending: bool) -> list[_Message]:
        sender, ranks, parts = self._sender, self._ranks, []
        while self._unready and (urgent or self._unready[0].ready()):
            parts.append(self._unready[0].part())
            self._exchanged.append(self._unready.popleft())
        due = ranks is not None and ranks.rank == 0 and sender.prompts.due()
        messages = gather(ranks, _Message(parts, bool(self._unready), urgent, sender.is_stopped(), ending, due))
        if any(isinstance(message, Answer) for message in messages):
            raise RanksApart("every rank must call session.should_save, and at the same points in its loop")
        gone = [at for at, message in enumerate(messages) if message is None or message.ending != ending]
        if gone and ending:
            return []  # A rank reports on after this one's loop has ended, and raises the error itself.
        if gone:
            raise RanksApart(
                f"rank {gone[0]} ended its loop after {self._sent} reports, and this rank makes more. "
                "Every rank must report the same number of times."
            )
        if any(message.stopped for message in messages):
            sender.end()
        if messages[0].save_due:
            sender.prompts.agree_next_time()
        for rank, message in enumerate(messages):
            self._parts.setdefault(rank, deque()).extend(message.parts)
        return messages
