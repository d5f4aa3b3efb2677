"""How a loop reaches its trial. A Tune function holds the link itself, and other processes call it: ``remote.py``."""

import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, Protocol

from raytrack.engine.mailbox import RESEND_SECONDS, Brief, LateScore, Letter, Note, Outbox, Post
from raytrack.engine.ports import Clock
from raytrack.session.rungs import RungReport, Rungs
from raytrack.store.folder import Folder

_NEWS_SECONDS = 0.1
FLUSH_SECONDS = 60.0


def in_a_thread(work: Callable[[], object]) -> None:
    threading.Thread(target=work, name="raytrack", daemon=True).start()


@dataclass(frozen=True)
class Machine:
    """Time and threads. The simulation has others."""

    clock: Clock = time
    spawn: Callable[[Callable[[], object]], None] = in_a_thread
    writer: Callable[[], Executor] = lambda: ThreadPoolExecutor(1, "raytrack-save")


class Link(Protocol):
    """``brief`` is the attempt's first. There is none without ``TrackingCallback``, and then no letter goes."""

    folder: Folder
    plan: dict[str, Any] | None
    brief: Brief | None

    def checkpoint(self) -> Any:
        """Ray's ``Checkpoint`` to resume from."""

    def reserve(self) -> str:
        """The name of the next checkpoint's folder."""

    def stored(self, name: str) -> None:
        """``checkpoint`` is this one from now on."""

    def deliver(self, metrics: dict[str, Any], note: Note) -> None:
        """Send a report, in order, without waiting for its answer. After the attempt's end it goes nowhere."""

    def goes_on(self, timeout: float | None) -> bool | None:
        """Tune's answer to all reports so far, or ``None`` if that does not come in time."""

    def release(self) -> None:
        """Send the report of a rung that waits for its late score, if there is one: see ``rungs.py``."""

    def post(self, letter: Letter) -> None: ...

    def flush(self) -> None:
        """Wait until the driver has every letter, or has ended the attempt."""

    def news(self) -> Brief | None:
        """The brief as it is now. Asking costs next to nothing."""


class Function(Protocol):
    """Tune's side of a function: see ``_ray/sessions.py``."""

    folder: Folder
    plan: dict[str, Any] | None

    def checkpoint(self) -> Any: ...

    def reserve(self) -> str: ...

    def stored(self, name: str) -> None: ...

    def send(self, metrics: dict[str, Any], note: Note | None, stored: str | None) -> None: ...

    def answer(self, timeout: float | None) -> bool | None: ...


class SavedSteps:
    """Tells metrics that join an earlier checkpoint from those of a loop whose count has begun again."""

    def __init__(self, brief: Brief | None) -> None:
        resumed = [brief.resumed] if brief and brief.resumed else []
        self._saved = {step: (name, False) for step, name in resumed}  # With whether its score is awaited.
        self._last = resumed[0][0] if resumed else 0
        self._first_names: set[str] | None = None

    def joins(self, step: int | None, names: Collection[str], save: str | None, scored_later: bool) -> str | None:
        """Take each report in turn. Returns the checkpoint that it joins, if it is no row of its own."""
        if step is None:
            return None
        name, awaited = self._saved.get(step, (None, False))
        # A count that begins again goes back, and reports what it did at first.
        again = step < self._last and (bool(save) or set(names) == self._first_names)
        if name and not save and (awaited or not again):
            self._saved[step] = name, False
            return name
        if again:
            self._saved = {at: one for at, one in self._saved.items() if at < step or one[1]}
        if step and self._first_names is None:
            self._first_names = set(names)
        self._last = step if again else max(step, self._last)
        self._saved |= {step: (save, scored_later)} if save else {}
        return None


class HomeLink:
    """In the trial's own process. Any thread may call it."""

    def __init__(self, function: Function, post: Post, machine: Machine) -> None:
        self.folder, self.plan = function.folder, function.plan
        self.checkpoint, self.stored = function.checkpoint, function.stored
        self._function, self._machine, self._clock = function, machine, machine.clock
        self.brief: Brief | None = _first_brief(post, self.folder.path, machine.clock)
        self._outbox = self.brief and Outbox(post, self.folder.path, self.brief)
        self._steps = SavedSteps(self.brief)
        self._rungs = Rungs(self.plan, self.brief)
        self._at_rung: RungReport | None = None  # It waits for its late score.
        self._reporting, self._posting = threading.RLock(), threading.Lock()
        self._answer: bool | None = True
        self._resending, self._read_at = False, self._clock.monotonic()

    def reserve(self) -> str:
        with self._reporting:
            return self._function.reserve()

    def deliver(self, metrics: dict[str, Any], note: Note) -> None:
        with self._reporting:
            joins = self._outbox and self._steps.joins(note.step, metrics, note.name, note.scored_later)
            if self._at_rung and joins == self._at_rung.note.name:
                self._at_rung = self._at_rung.with_score(metrics, note)
                return self.release()
            self.release()
            if not self.goes_on(None):
                return
            if joins:
                self.post(LateScore(joins, metrics))
            elif self._rungs.awaits_score(metrics, note):
                self._at_rung = RungReport(metrics, note)
                self._machine.spawn(self._release_at_notice)
            else:
                self._send(metrics, note)

    def release(self) -> None:
        if self._at_rung is None:  # Without the lock, which a wait for Tune's answer holds.
            return
        with self._reporting:
            report, self._at_rung = self._at_rung, None
            if report:
                self._send(report.metrics, report.note)

    def _release_at_notice(self) -> None:
        """A machine that is about to go cannot wait for the validation, and the checkpoint must be committed."""
        while self._at_rung and (brief := self.news()):
            if brief.notice:
                return self.release()
            self._clock.sleep(RESEND_SECONDS)

    def _send(self, metrics: dict[str, Any], note: Note) -> None:
        if self._outbox and (note.name or note.last) and self._outbox.mail.letters:
            note = replace(note, mail=self._outbox.mail)
        # Tune would stop the trial as soon as it has the last checkpoint, though the script has more to do.
        whole = note.receipt and note.receipt.manifest and not (note.last and self.brief)
        self._function.send(metrics, note if self.brief or self.plan else None, note.name if whole else None)
        self._answer = None

    def goes_on(self, timeout: float | None) -> bool | None:
        if self._answer is None and self._reporting.acquire(timeout=-1 if timeout is None else timeout):
            try:
                self._answer = self._function.answer(timeout) if self._answer is None else self._answer
            finally:
                self._reporting.release()
        return self._answer

    def post(self, letter: Letter) -> None:
        if self._outbox is None:
            return
        with self._posting:
            self._outbox.add(letter)
            idle, self._resending = not self._resending, True
        if idle:
            self._machine.spawn(self._resend)

    def flush(self) -> None:
        self.release()
        deadline = self._clock.monotonic() + FLUSH_SECONDS
        while self.news() and self._outbox and self._outbox.mail.letters and self._clock.monotonic() < deadline:
            self._clock.sleep(_NEWS_SECONDS / 2)

    def news(self) -> Brief | None:
        if self._outbox and self._clock.monotonic() - self._read_at >= _NEWS_SECONDS:
            with self._posting:
                self._read_at = self._clock.monotonic()
                self._outbox.refresh()
        return self._outbox.brief if self._outbox and not self._outbox.closed else None

    def _resend(self) -> None:
        assert self._outbox is not None
        while True:
            self._clock.sleep(RESEND_SECONDS)
            with self._posting:
                self._outbox.send()
                if self._outbox.closed or not self._outbox.mail.letters:
                    self._resending = False
                    return


def _first_brief(post: Post, address: str, clock: Clock) -> Any:
    deadline = clock.monotonic() + FLUSH_SECONDS
    while True:
        try:
            return post.get(address)
        except OSError:
            if clock.monotonic() >= deadline:
                raise
            clock.sleep(_NEWS_SECONDS)


def check_shared(link: Link, who: str) -> None:
    folder = link.folder
    if link.brief and not folder.is_bucket and not folder.filesystem.get_file_info(link.brief.claim).is_file:
        raise not_shared(folder, who)


def not_shared(folder: Folder, who: str) -> RuntimeError:
    return RuntimeError(
        f"{who} does not see the files that the driver writes to {folder.path}, so its checkpoints would be lost. "
        "Give a storage_path that all nodes share, such as s3://bucket/runs or a folder on NFS."
    )
