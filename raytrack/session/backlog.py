"""Hold a loop's reports until every rank has its part ready, and send them in order. Each ``Loop`` has one.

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
from raytrack.session.prompts import ASK_TOGETHER, Answer, SavePrompts
from raytrack.timing.reporting import Reporter
from raytrack.timing.timings import Timings


class Part(NamedTuple):
    """What one rank brings to a report."""

    metrics: dict[str, Any]
    timings: Timings | None
    saves: bool
    saves_state: bool  # Its checkpoint is a ``state``, and not a folder.
    step: int | None
    scored_later: bool


class HeldReport:
    """A report that has not gone yet. Making one copies the metrics, and never waits for the GPU."""

    def __init__(self, metrics: Mapping[str, Any], note: Note, save: Save | None, reporter: Reporter | None) -> None:
        self._pending: list[Later] = []
        self._metrics = plain(metrics, self._pending)
        self.note = note
        self.save = save
        self.reporter = reporter
        self._was_held_back = False

    def ready(self) -> bool:
        """Say whether the GPU has finished this report's spans and tensors."""
        spans_are_ready = self.reporter is None or self.reporter.ready()
        if spans_are_ready and all(value.ready() for value in self._pending):
            return True
        self._was_held_back = True
        return False

    def part(self) -> Part:
        """Return this rank's part. It waits for the GPU unless the report is ``ready``."""
        timings = None
        if self.reporter:
            timings = self.reporter.timings()
        metrics = self._metrics
        if self._pending:
            metrics = self._read_pending()
        if self.save is None:
            return Part(metrics, timings, False, False, self.note.step, False)
        return Part(metrics, timings, True, self.save.is_state, self.note.step, bool(self.save.scored_later))

    def _read_pending(self) -> dict[str, Any]:
        try:
            return plain(self._metrics)
        except ValueError as error:
            if not self._was_held_back:
                raise
            raise ValueError(f"in a report that wait=False held back: {error}") from error


class Sender(Protocol):
    """What a backlog needs of its ``Loop``."""

    prompts: SavePrompts

    def send(self, held: HeldReport, parts: list[Part], ranks: Ranks | None) -> dict[str, Any]: ...

    def is_stopped(self) -> bool: ...

    def end(self) -> None: ...


class _Message(NamedTuple):
    """What one rank tells the others in an exchange."""

    parts: list[Part]
    behind: bool  # This rank has reports that are not ready.
    urgent: bool  # It needs all reports to go now.
    stopped: bool  # Tune has stopped or paused the trial.
    ending: bool  # Its loop has ended, and it is sending what is left.
    save_due: bool  # Rank 0 has news for ``should_save``.


class Backlog:
    def __init__(self, sender: Sender) -> None:
        self._sender = sender
        self._ranks: Ranks | None = None
        self._unready: deque[HeldReport] = deque()  # The GPU has yet to finish these.
        self._exchanged: deque[HeldReport] = deque()  # These wait for the parts of other ranks.
        self._parts: dict[int, deque[Part]] = {}  # By rank.
        self._is_sending = False
        self._sent_count = 0

    def add(self, report: HeldReport, ranks: Ranks | None, urgent: bool) -> dict[str, Any] | None:
        """Send what can go, and return the metrics of the last report that went."""
        if ranks is not self._ranks:
            self.flush()
            self._ranks = ranks
            self._parts = {}
        self._unready.append(report)
        return self._advance(urgent, ending=False)

    def flush(self) -> None:
        """Wait for the GPU and send everything. Every rank has as many reports left, so all or none exchange."""
        if (self._unready or self._exchanged) and not self._is_sending:
            self._advance(urgent=True, ending=True)

    def _advance(self, urgent: bool, ending: bool) -> dict[str, Any] | None:
        self._is_sending = True
        sent = None
        try:
            messages = self._exchange(urgent, ending)
            if any(message.urgent for message in messages) and any(message.behind for message in messages):
                self._exchange(urgent=True, ending=ending)
            while messages and all(self._parts.values()):
                parts = [queue.popleft() for queue in self._parts.values()]
                sent = self._sender.send(self._exchanged.popleft(), parts, self._ranks)
                self._sent_count += 1
        except BaseException:
            # What is left could name a checkpoint folder that the loop is about to remove.
            self._unready = deque()
            self._exchanged = deque()
            self._parts = {}
            raise
        finally:
            self._is_sending = False
        return sent

    def _exchange(self, urgent: bool, ending: bool) -> list[_Message]:
        """Trade ready parts with the other ranks, and return each rank's message."""
        sender = self._sender
        ranks = self._ranks
        parts = []
        while self._unready and (urgent or self._unready[0].ready()):
            parts.append(self._unready[0].part())
            self._exchanged.append(self._unready.popleft())
        save_due = ranks is not None and ranks.rank == 0 and sender.prompts.due()
        messages = gather(ranks, _Message(parts, bool(self._unready), urgent, sender.is_stopped(), ending, save_due))
        if any(isinstance(message, Answer) for message in messages):
            raise RanksApart(ASK_TOGETHER)
        for rank, message in enumerate(messages):
            # A rank whose loop has ended with nothing left to send says ``None``.
            if message is not None and message.ending == ending:
                continue
            if ending:
                return []  # That rank reports on after this one's loop has ended, and raises the error itself.
            raise RanksApart(
                f"rank {rank} ended its loop after {self._sent_count} reports, and this rank makes more. "
                "Every rank must report the same number of times."
            )
        if any(message.stopped for message in messages):
            sender.end()
        if messages[0].save_due:
            sender.prompts.agree_next_time()
        for rank, message in enumerate(messages):
            self._parts.setdefault(rank, deque()).extend(message.parts)
        return messages
