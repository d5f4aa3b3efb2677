"""Get the Python stacks of processes that hang, without their help.

A process that has called ``register`` writes its stacks to a file of its own on a signal. ``faulthandler`` does that in
C, so it works while another thread holds the GIL. The start-up hook and the keeper load this file by its path, so it
imports nothing of raytrack's, and suits an older Python.
"""

from __future__ import annotations

import faulthandler
import os
import signal
import time
from contextlib import suppress
from typing import Any

_SIGNAL = signal.SIGURG  # A process that has no handler for it ignores it.
_ANSWER_SECONDS = 3.0
_POLL_SECONDS = 0.1
_folder = ""
_descriptor: int | None = None


def register(folder: str) -> None:
    """Have this process, and each that it forks, write its stacks in ``folder`` when asked."""
    global _folder
    if not _folder:
        os.register_at_fork(after_in_child=_open_own_file)
    _folder = folder
    earlier = _descriptor
    _open_own_file()
    if earlier is not None and earlier != _descriptor:  # Ray has given this process to another attempt.
        os.close(earlier)


def _open_own_file() -> None:
    global _descriptor
    with suppress(OSError):  # A process may run as another user, or outlive the attempt's scratch folder.
        with suppress(FileExistsError):
            os.mkdir(_folder)
        _descriptor = os.open(file_of(_folder, os.getpid()), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        faulthandler.register(_SIGNAL, _descriptor, all_threads=True)


def file_of(folder: str, pid: int) -> str:
    return os.path.join(folder, str(pid))


def collect(folder: str, processes: list[Any]) -> str:
    """Describe each of these ``psutil`` processes, with its stacks. Any that is stopped is continued to give them."""
    import psutil

    headings = {}
    for process in processes:
        with suppress(psutil.Error):
            status = process.status()
            if status != psutil.STATUS_ZOMBIE:
                headings[process.pid] = f"Process {process.pid} ({process.name()}), which is {status}"
                process.send_signal(_SIGNAL)
                process.resume()
    files = {pid: file_of(folder, pid) for pid in headings if os.path.exists(file_of(folder, pid))}
    _wait_until_written(list(files.values()))

    parts = []
    for pid, heading in headings.items():
        stacks = ""
        if pid in files:
            with open(files[pid], errors="replace") as file:
                stacks = file.read().rstrip()
        if stacks:
            parts.append(f"{heading}:\n{stacks}\n")
        else:
            parts.append(f"{heading}, gave no Python stack.\n")
    return "\n".join(parts)


def _wait_until_written(files: list[str]) -> None:
    deadline = time.monotonic() + _ANSWER_SECONDS
    earlier_sizes = None
    while time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        sizes = [os.path.getsize(file) for file in files]
        if all(sizes) and sizes == earlier_sizes:
            return
        earlier_sizes = sizes
