"""The link by which a ``TrialLoop`` reaches its trial.

``Link`` is the interface. ``HomeLink`` does the work, in the process of the trial's Tune function. Other processes call
that one through ``remote.py``.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, Protocol

from raytrack.engine.mailbox import RESEND_SECONDS, Brief, LateScore, Letter, Note, Outbox, Post
from raytrack.engine.ports import Clock
from raytrack.inside import signs
from raytrack.session.rungs import RungReport, Rungs
from raytrack.session.saved_steps import SavedSteps
from raytrack.store.folder import Folder

_NEWS_SECONDS = 0.1  # The brief is read no more often than this.
FLUSH_SECONDS = 60.0  # The longest wait for the driver.


def in_a_thread(work: Callable[[], object]) -> None:
    threading.Thread(target=work, name="raytrack", daemon=True).start()


@dataclass(frozen=True)
class Machine:
    """The clock and the threads that a loop uses. The simulation passes its own."""

    clock: Clock = time
    spawn: Callable[[Callable[[], object]], None] = in_a_thread
    writer: Callable[[], Executor] = lambda: ThreadPoolExecutor(1, "raytrack-save")


class Link(Protocol):
    """All that a loop needs of its trial.

    ``brief`` is the attempt's first. There is none without ``TrackingCallback``, and then no letter goes.
    """

    folder: Folder
    plan: dict[str, Any] | None
    brief: Brief | None

    def checkpoint(self) -> Any:
        """Return Ray's ``Checkpoint`` to resume from."""

    def reserve(self) -> str:
        """Take the name of the next checkpoint's folder."""

    def stored(self, name: str) -> None:
        """Note that this checkpoint is whole, so that ``checkpoint`` returns it from now on."""

    def deliver(self, metrics: dict[str, Any], note: Note) -> None:
        """Send a report, in order, without waiting for its answer. After the attempt's end it goes nowhere."""

    def goes_on(self, timeout: float | None) -> bool | None:
        """Say whether Tune lets the trial go on after all reports so far, or ``None`` if it does not say in time."""

    def release(self) -> None:
        """Send the report of a rung that waits for its late score, if there is one: see ``rungs.py``."""

    def post(self, letter: Letter) -> None:
        """Send the driver a letter, again and again until it has it."""

    def flush(self) -> None:
        """Wait until the driver has every letter, or has ended the attempt."""

    def news(self) -> Brief | None:
        """Return the brief as it is now, or ``None`` once the attempt has ended. Asking costs next to nothing."""


class Function(Protocol):
    """Tune's side of a function: see ``_ray/sessions.py``."""

    folder: Folder
    plan: dict[str, Any] | None

    def checkpoint(self) -> Any: ...

    def reserve(self) -> str: ...

    def stored(self, name: str) -> None: ...

    def send(self, metrics: dict[str, Any], note: Note | None, stored: str | None) -> None: ...

    def answer(self, timeout: float | None) -> bool | None: ...


class HomeLink:
    """The link in the trial's own process. Any thread may call it."""

    def __init__(self, function: Function, post: Post, machine: Machine) -> None:
        self.folder = function.folder
        self.plan = function.plan
        self._function = function
        self._machine = machine
        self._clock = machine.clock
        self.brief = _first_brief(post, self.folder.path, machine.clock)

        # Reports, which go to Tune.
        self._reporting = threading.RLock()
        self._steps = SavedSteps(self.brief)
        self._rungs = Rungs(self.plan, self.brief)
        self._at_rung: RungReport | None = None  # It waits for its late score.
        self._answer: bool | None = True  # ``None`` until Tune has answered the last report.

        # Letters, which go to the driver.
        self._posting = threading.Lock()
        self._outbox: Outbox | None = None
        if self.brief:
            self._outbox = Outbox(post, self.folder.path, self.brief)
        self._is_resending = False
        self._news_read_at = self._clock.monotonic()

    def checkpoint(self) -> Any:
        return self._function.checkpoint()

    def stored(self, name: str) -> None:
        self._function.stored(name)

    def reserve(self) -> str:
        with self._reporting:
            return self._function.reserve()

    def deliver(self, metrics: dict[str, Any], note: Note) -> None:
        with self._reporting:
            joined_checkpoint = None
            if self._outbox:
                joined_checkpoint = self._steps.joins(note.step, metrics, note.name, note.scored_later)
            if self._at_rung and joined_checkpoint == self._at_rung.note.name:
                self._at_rung = self._at_rung.with_score(metrics, note)
                self.release()
                return
            self.release()
            if not self.goes_on(None):
                return
            if joined_checkpoint:
                self.post(LateScore(joined_checkpoint, metrics))
            elif self._rungs.awaits_score(metrics, note):
                self._at_rung = RungReport(metrics, note)
                self._machine.spawn(self._release_at_notice)
            else:
                self._send(metrics, note)

    def release(self) -> None:
        if self._at_rung is None:  # Without the lock, which a wait for Tune's answer holds.
            return
        with self._reporting:
            report = self._at_rung
            self._at_rung = None
            if report:
                self._send(report.metrics, report.note)

    def _release_at_notice(self) -> None:
        """Send the rung's report without its score if a preemption notice comes.

        A machine that is about to go cannot wait for the validation, and the checkpoint must be committed.
        """
        while self._at_rung:
            brief = self.news()
            if brief is None:
                return
            if brief.notice:
                self.release()
                return
            self._clock.sleep(RESEND_SECONDS)

    def _send(self, metrics: dict[str, Any], note: Note) -> None:
        if self._outbox and (note.name or note.last) and self._outbox.mail.letters:
            note = replace(note, mail=self._outbox.mail)
        stored = None
        if note.receipt and note.receipt.manifest:
            stored = note.name
        if note.last and self.brief:
            # Tune would stop the trial as soon as it has the last checkpoint, though the script has more to do.
            stored = None
        if self.brief or self.plan:
            self._function.send(metrics, note, stored)
        else:  # Nothing of raytrack's is there to take the note out of the result.
            self._function.send(metrics, None, stored)
        self._answer = None

    def goes_on(self, timeout: float | None) -> bool | None:
        if self._answer is not None:
            return self._answer
        lock_timeout = -1.0  # A lock's word for no limit.
        if timeout is not None:
            lock_timeout = timeout
        if self._reporting.acquire(timeout=lock_timeout):
            try:
                if self._answer is None:  # Another thread may have taken it meanwhile.
                    self._answer = self._function.answer(timeout)
            finally:
                self._reporting.release()
        return self._answer

    def post(self, letter: Letter) -> None:
        if self._outbox is None:
            return
        with self._posting:
            self._outbox.add(letter)
            was_resending = self._is_resending
            self._is_resending = True
        if not was_resending:
            self._machine.spawn(self._resend)

    def flush(self) -> None:
        self.release()
        deadline = self._clock.monotonic() + FLUSH_SECONDS
        while self.news() and self._has_letters() and self._clock.monotonic() < deadline:
            self._clock.sleep(_NEWS_SECONDS / 2)

    def news(self) -> Brief | None:
        if self._outbox is None:
            return None
        if self._clock.monotonic() - self._news_read_at >= _NEWS_SECONDS:
            with self._posting:
                self._news_read_at = self._clock.monotonic()
                self._outbox.refresh()
        if self._outbox.closed:
            return None
        return self._outbox.brief

    def sign(self, rank: int, doing: str) -> None:
        """Take a sign of progress from one of Train's workers."""
        signs.give_for(rank, doing)

    def _has_letters(self) -> bool:
        """Say whether there are letters that the driver has not acknowledged."""
        return self._outbox is not None and bool(self._outbox.mail.letters)

    def _resend(self) -> None:
        assert self._outbox is not None
        while True:
            self._clock.sleep(RESEND_SECONDS)
            with self._posting:
                self._outbox.send()
                if self._outbox.closed or not self._has_letters():
                    self._is_resending = False
                    return


def _first_brief(post: Post, address: str, clock: Clock) -> Brief | None:
    """Read the attempt's brief, trying again while the post fails. An untracked trial has none."""
    deadline = clock.monotonic() + FLUSH_SECONDS
    while True:
        try:
            return post.get(address)
        except OSError:
            if clock.monotonic() >= deadline:
                raise
            clock.sleep(_NEWS_SECONDS)


def when_killed(link: Link, end: Callable[[], object]) -> None:
    """Call ``end`` on a thread, once the driver has ended the attempt.

    Tune's own call to end it waits behind the step, which may hang.
    """

    def wait() -> None:
        while (brief := link.news()) and not brief.killed:
            time.sleep(RESEND_SECONDS)
        end()

    if link.brief:
        in_a_thread(wait)


def check_shared(link: Link, who: str) -> None:
    """Raise unless this process sees the driver's storage. ``who`` names this process in the error."""
    folder = link.folder
    if link.brief is None or folder.is_bucket:
        return
    if not folder.filesystem.get_file_info(link.brief.claim).is_file:
        raise not_shared(folder, who)


def not_shared(folder: Folder, who: str) -> RuntimeError:
    return RuntimeError(
        f"{who} does not see the files that the driver writes to {folder.path}, so its checkpoints would be lost. "
        "Give a storage_path that all nodes share, such as s3://bucket/runs or a folder on NFS."
    )
