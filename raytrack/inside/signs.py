"""The signs of progress that a process gives between its reports, for the driver's watchdog.

Giving one only counts it, as that happens many times in a step. A thread looks at the count now and then, and passes
on what the process is doing. A command's processes write that to files, and Ray's own processes post it.
"""

import os
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path

from raytrack.inside import notes

START = "start"  # From getting its resources to the first report.
STEP = "step"  # Whatever a loop does without saying what.
VALIDATION = "validation"
SAVE = "save"
END = "end"  # What a script does after its training.
EXIT = "exit"  # The script is through, and its process is closing down.
_BY_PRECEDENCE = (END, VALIDATION, SAVE, EXIT)
_FORWARD_SECONDS = 0.5
_FOLDER = "signs"  # In a program's scratch folder.


class Pulse:
    """What one process has to show for itself. Any thread may call it."""

    def __init__(self) -> None:
        self.count = 0
        self.activities: dict[Hashable, str] = {}  # Those under way, by whoever began them.
        self.exits_at: int | None = None  # The count as the main thread ended. A later sign is of a thread's work.
        self.send: Callable[[str], None] | None = None

    def doing(self) -> str:
        activities = list(self.activities.values())
        if self.exits_at == self.count:
            return EXIT
        return foremost(activities)


pulse = Pulse()


def give() -> None:
    pulse.count += 1


def begin(owner: Hashable, activity: str) -> None:
    pulse.activities[owner] = activity
    pulse.count += 1


def end(owner: Hashable) -> None:
    if pulse.activities.pop(owner, None):
        pulse.count += 1


def give_for(source: Hashable, doing: str) -> None:
    """Give a sign on behalf of another process or node, which is now ``doing`` this."""
    begin(source, doing)


def exits() -> None:
    """Say that this process's script has ended well."""
    pulse.exits_at = pulse.count
    send_now()


@contextmanager
def closing_down() -> Iterator[None]:
    """Mark a call that comes when a script's work is done, and that may never return."""
    pulse.activities[closing_down] = EXIT
    send_now()
    try:
        yield
    finally:
        pulse.activities.pop(closing_down, None)


def foremost(activities: Iterable[str]) -> str:
    """Choose the one to go by, of several that are under way at once."""
    found = set(activities)
    for activity in _BY_PRECEDENCE:
        if activity in found:
            return activity
    return STEP


def forward(send: Callable[[str], None]) -> None:
    """From now on, call ``send`` with what this process is doing, soon after each sign. It may raise ``OSError``."""
    pulse.send = send
    pulse.activities = {}
    threading.Thread(target=_forward, args=(send, pulse.count), name="raytrack-signs", daemon=True).start()


def stop_forwarding() -> None:
    pulse.send = None


def _forward(send: Callable[[str], None], count: int) -> None:
    sent = (count, STEP)
    while pulse.send is send:
        state = (pulse.count, pulse.doing())
        if state != sent:
            with suppress(OSError):
                send(state[1])
                sent = state
        time.sleep(_FORWARD_SECONDS)


def send_now() -> None:
    """Pass a sign on at once, as the thread may get no further turn."""
    if pulse.send is not None:
        with suppress(OSError):
            pulse.send(pulse.doing())


# A command's processes.


def forward_from_program() -> None:
    """Pass this process's signs to its trial, if it belongs to a command's program."""
    if notes.SCRATCH in os.environ:
        _forward_to_file(os.getpid())  # A forked child has lost its parent's thread.


@cache
def _forward_to_file(pid: int) -> None:
    forward(partial(_write, notes.scratch() / _FOLDER / str(pid)))


def _write(path: Path, doing: str) -> None:
    path.parent.mkdir(exist_ok=True)
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT)
    try:
        os.write(descriptor, f"{doing:<12}{time.monotonic_ns():>24}".encode())  # Always of one length.
    finally:
        os.close(descriptor)


class Files:
    """The signs that a program's processes have left in its ``scratch`` folder."""

    def __init__(self, scratch: Path) -> None:
        self._folder = scratch / _FOLDER
        self._texts: dict[int, str] = {}

    def news(self) -> str | None:
        """Say what the processes are doing, if any has given a sign since the last call."""
        texts = {int(path.name): path.read_text() for path in self._folder.glob("*")}
        if texts == self._texts:
            return None
        self._texts = texts
        # Whether the program as a whole is at its exit depends on more than one process's word.
        return foremost(doing for doing in map(self.doing, texts) if doing != EXIT)

    def doing(self, pid: int) -> str:
        return self._texts.get(pid, "").partition(" ")[0] or STEP
