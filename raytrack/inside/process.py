"""A process of the program joins its trial: it says what it was given, and from then on records how it ends."""

import multiprocessing
import os
import sys
import threading
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

from raytrack.inside import ending, notes, signs

_SETTINGS_FILES = (".yaml", ".yml", ".json", ".toml", ".cfg", ".ini", ".env", ".gin")
_LARGEST_FILE = 2**20


class Process:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self._last_words: list[Callable[[], None]] = []
        self._exit_status: object = None  # What ``sys.exit`` was given.
        signs.forward_from_program()
        ending.record(self._say_last_words)
        self._watch_exits()
        # ``atexit`` is too late: thread pools refuse an upload's work by then. And multiprocessing's children skip it.
        threading._register_atexit(self._say_last_words)  # type: ignore[attr-defined]
        environment = {name: checksum(value) for name, value in os.environ.items()}
        notes.write(notes.Joined(self.pid, time.time(), rank(), _is_accountable(), sys.argv, environment, _files()))

    def at_exit(self, call: Callable[[], None]) -> None:
        self._last_words.append(call)

    def was_signalled(self) -> bool:
        return ending.of(notes.scratch(), self.pid).signal is not None

    def has_failed(self) -> bool:
        """Tell whether the script has ended with an error. Python's exit hooks are not told."""
        return hasattr(sys, "last_value") or self._exit_status not in (None, 0)

    def _watch_exits(self) -> None:
        """Note the status before the exit hooks run, as one of them may hang."""
        pythons_exit = sys.exit

        def noted_exit(status: Any = None) -> NoReturn:
            if threading.current_thread() is threading.main_thread():
                self._exit_status = status
            pythons_exit(status)

        sys.exit = noted_exit

    def _say_last_words(self) -> None:
        while self._last_words and os.getpid() == self.pid:
            self._last_words.pop(0)()
        if os.getpid() == self.pid and not self.has_failed():
            signs.exits()


def join() -> Process:
    return _process(os.getpid())  # A forked child is a process of its own.


@cache
def _process(pid: int) -> Process:
    return Process()


def rank() -> int:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    return int(os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or os.environ.get("PET_NODE_RANK") or 0)


def checksum(text: str) -> int:
    return zlib.crc32(os.fsencode(text))


def _is_accountable() -> bool:
    ray = sys.modules.get("ray")
    is_ray_worker = ray and ray.is_initialized() and ray.get_runtime_context().worker.mode == ray.WORKER_MODE
    return ending.IS_RECORDED and not is_ray_worker and not multiprocessing.current_process().daemon


def _files() -> dict[str, int]:
    """Checksum the files through which a shell script may have passed a trial's values on."""
    named = [Path(word.rpartition("=")[2]) for word in sys.argv]
    nearby = [path for path in Path().iterdir() if path.suffix in _SETTINGS_FILES]
    checksums = {}
    for path in named + nearby:
        with suppress(OSError):  # Most words are no file.
            if path.is_file() and path.stat().st_size <= _LARGEST_FILE:
                checksums[path.name] = zlib.crc32(path.read_bytes())
    return checksums
