"""Record how a process ends, since a shell around it may hide that.

Python's exit hooks are not told the exit code. glibc's ``on_exit`` is, and calls a function with the code and a
pointer. ``fputc`` takes just those two, so it writes the code to a file as one byte. A process that is killed writes
nothing. The signals that Python's handlers took are in a second file, a byte each.
"""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from raytrack.inside import notes

_ASKING_TO_END = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
IS_RECORDED = sys.platform == "linux"  # Other systems have no ``on_exit``.


@dataclass(frozen=True)
class Ending:
    """``code`` and ``time`` are ``None`` for a process that was killed, or is still running."""

    code: int | None
    time: float | None
    signal: signal.Signals | None  # It was asked to end by this one, and handled that itself.

    @property
    def is_good(self) -> bool:
        return self.code == 0 and self.signal is None


def of(folder: Path, pid: int) -> Ending:
    codes, signals = _exit_file(folder, pid).read_bytes(), _signal_file(folder, pid).read_bytes()
    asked_by = next((number for number in _ASKING_TO_END if number in signals), None)
    if not codes:
        return Ending(None, None, asked_by)
    return Ending(codes[-1], _exit_file(folder, pid).stat().st_mtime, asked_by)


def record(before_quick_exit: Callable[[], None]) -> None:
    """Have this process record its end. ``before_quick_exit`` stands in for the hooks that ``os._exit`` skips."""
    folder, pid = notes.scratch(), os.getpid()
    _exit_file(folder, pid).touch()
    _record_signals(_signal_file(folder, pid))
    if IS_RECORDED:
        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        stream = libc.fopen(bytes(_exit_file(folder, pid)), b"ae")
        libc.on_exit(libc.fputc, ctypes.c_void_p(stream))
    quick_exit = os._exit

    def recorded_exit(status: int) -> NoReturn:
        try:
            if os.getpid() == pid:
                before_quick_exit()
                _exit_file(folder, pid).write_bytes(bytes([status % 256]))
        finally:
            quick_exit(status)

    os._exit = recorded_exit


def _record_signals(path: Path) -> None:
    """Python writes each signal that it handles to its wake-up file. There is only one, and asyncio may have it."""
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK)
    if threading.current_thread() is not threading.main_thread():
        return
    earlier = signal.set_wakeup_fd(descriptor)
    if earlier != -1:
        signal.set_wakeup_fd(earlier)
        return
    # A pool ends its forked workers by SIGTERM, which says nothing of this process.
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))


def _exit_file(folder: Path, pid: int) -> Path:
    return folder / f"{pid}.exit"


def _signal_file(folder: Path, pid: int) -> Path:
    return folder / f"{pid}.signals"
