"""Read a trial's output over all its attempts, or follow it, in pieces of bounded size. This is ``raytrack logs``."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from raytrack.engine.events import Decided, Failed
from raytrack.engine.ports import Clock
from raytrack.engine.trial import ENDED
from raytrack.results.failures import failures_of
from raytrack.results.stored_sweep import StoredSweep
from raytrack.store import logs
from raytrack.store.folder import Folder
from raytrack.store.logs import Place, StoredLog

_LOCAL_POLL_SECONDS = 0.25
_POLL_SECONDS = 2.0
_LOCAL_LAST_SECONDS = 2.0  # A trial's last output is stored a moment after its journal says that it has ended.
_LAST_SECONDS = logs.UPLOAD_SECONDS + 2.0
_WIND_DOWN_SECONDS = 6.0  # The program of a trial that is stopped in mid-step ends later still.


@dataclass(frozen=True)
class Printed:
    """A piece of one process's output. It ends with a line or a state of a progress bar, where it can."""

    log: StoredLog
    attempt: int  # From 1.
    data: bytes


@dataclass(frozen=True)
class Unattended:
    """Following has ended although the trial has not, as no driver runs the sweep."""


class TrialOutput:
    """Gives each piece of a trial's output once, with the journal's failures in their places."""

    def __init__(self, trial_folder: Folder, clock: Clock = time) -> None:
        self._folder = trial_folder
        self._clock = clock
        self._places: dict[str, Place] = defaultdict(Place)
        self._unended: dict[str, bytes] = defaultdict(bytes)  # The start of a line, by log.
        self._failures: list[Failed] = []
        self._failures_given = 0
        self.stop: Decided | None = None  # What ended the trial, as last read.
        self._has_ended = False
        self._is_unattended = False
        self._journal_due = 0.0

    def so_far(self) -> Iterator[Printed | Failed]:
        self._read_journal()
        yield from self._news(to_the_end=True)

    def follow(self) -> Iterator[Printed | Failed | Unattended]:
        """Go on until the trial has ended, or nothing runs it any more."""
        poll_seconds, last_seconds = _POLL_SECONDS, _LAST_SECONDS
        if self._folder.is_local:
            poll_seconds, last_seconds = _LOCAL_POLL_SECONDS, _LOCAL_LAST_SECONDS
        self._read_journal()
        deadline = -math.inf
        while not (self._has_ended or self._is_unattended) or self._clock.monotonic() < self._extended(deadline):
            if not (self._has_ended or self._is_unattended):
                deadline = self._clock.monotonic() + poll_seconds + last_seconds
            yield from self._news(to_the_end=False)
            self._clock.sleep(poll_seconds)
            if self._clock.monotonic() >= self._journal_due:
                self._read_journal()
        yield from self._news(to_the_end=True)
        if not self._has_ended:
            yield Unattended()

    def _extended(self, deadline: float) -> float:
        if self.stop is None:
            return deadline
        return deadline + _WIND_DOWN_SECONDS

    def _read_journal(self) -> None:
        began = self._clock.monotonic()
        sweep = StoredSweep(self._folder.parent, [self._folder.name])
        self._has_ended = sweep.finished
        self._is_unattended = sweep.driver_is_gone
        for trial in sweep.trials:
            self._has_ended = sweep.finished or trial.state.state in ENDED
            self._failures = failures_of(trial)
            if self._has_ended:
                self.stop = trial.state.stop
        now = self._clock.monotonic()
        self._journal_due = now + 10 * (now - began)  # A long journal is read less often.

    def _news(self, to_the_end: bool) -> Iterator[Printed | Failed]:
        attempt = 0
        for log in logs.listed(self._folder):
            if not log.source:
                attempt += 1
                yield from self._failures_before(log.began)
            for data in self._pieces(log, to_the_end):
                yield Printed(log, max(1, attempt), data)
        if to_the_end:  # Until then, more of the attempt that failed may come.
            yield from self._failures_before(float("inf"))

    def _failures_before(self, moment: float) -> Iterator[Failed]:
        for failure in self._failures[self._failures_given :]:
            if failure.time > moment:
                return
            self._failures_given += 1
            yield failure

    def _pieces(self, log: StoredLog, to_the_end: bool) -> Iterator[bytes]:
        for block in logs.blocks(self._folder, log, self._places[log.name]):
            data = self._unended[log.name] + block
            end = logs.whole_lines(data)
            self._unended[log.name] = data[end:]
            if end:
                yield data[:end]
        if to_the_end and self._unended[log.name]:
            yield self._unended.pop(log.name)
