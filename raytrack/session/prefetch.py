"""Download the checkpoint that a trainer will resume from, while its program still imports and loads its model.

``command/process/node.py`` begins a ``Prefetch`` before it starts the program, and ``LazyCheckpoint`` asks for it with
``lent``. They meet in the attempt's scratch folder, so nothing is left once the attempt has ended:

    prefetch.lock    locked until the download has ended, well or not
    prefetch-<sum>   the whole checkpoint, under a checksum of its path. It appears only once it is complete.

If the download fails, the program finds nothing, and downloads the checkpoint itself.
"""

import fcntl
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from raytrack._log import logger
from raytrack._threads import in_background
from raytrack.inside.process import checksum
from raytrack.store.folder import Folder, path_inside

PIECE_BYTES = 16 * 2**20  # Of one request. A bucket is quick only with several at once, also within one file.
_THREADS = 8
_STOP_SECONDS = 10.0
_LOCK = "prefetch.lock"


class Prefetch:
    """A download in the background. It begins at once."""

    def __init__(self, checkpoint: Folder, scratch: Path) -> None:
        self._checkpoint = checkpoint
        self._target = _folder_for(checkpoint.path, scratch)
        self._partial = scratch / "prefetch.partial"
        self._stopped = threading.Event()
        self._lock = (scratch / _LOCK).open("w")
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        self._running = in_background(self._run)

    def stop(self) -> None:
        """Give up what is not yet downloaded. Call it before the scratch folder is removed."""
        self._stopped.set()
        futures.wait([self._running], _STOP_SECONDS)

    def _run(self) -> None:
        with self._lock:
            try:
                self._download()
                self._partial.rename(self._target)
            except Exception as error:  # A user's own filesystem can raise anything.
                shutil.rmtree(self._partial, ignore_errors=True)
                if not self._stopped.is_set():
                    logger.warning(f"{self._checkpoint.path} could not be downloaded ahead of its trainer: {error}")

    def _download(self) -> None:
        pieces = []
        for name, entry in self._checkpoint.entries(recursive=True).items():
            path = path_inside(self._partial, name)
            if not entry.is_file:
                path.mkdir(parents=True, exist_ok=True)
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            for start in range(0, entry.size, PIECE_BYTES):
                pieces.append((name, start, min(PIECE_BYTES, entry.size - start)))
        with ThreadPoolExecutor(_THREADS, "raytrack-prefetch") as pool:
            list(pool.map(lambda piece: self._copy(*piece), pieces))

    def _copy(self, name: str, start: int, size: int) -> None:
        if self._stopped.is_set():
            raise InterruptedError
        with self._checkpoint.filesystem.open_input_file((self._checkpoint / name).path) as source:
            data = source.read_at(size, start)
        if len(data) != size:
            raise OSError(f"{name} is shorter than it was listed")
        with (self._partial / name).open("r+b") as target:
            target.seek(start)
            target.write(data)


@contextmanager
def lent(checkpoint_path: str, scratch: Path) -> Iterator[str | None]:
    """Wait for the download, and give a local folder with that checkpoint, or ``None`` if there is none.

    Each rank gets hard links of its own. The first that is done removes the download, and the disk is free once the
    last is done.
    """
    download = _folder_for(checkpoint_path, scratch)
    with tempfile.TemporaryDirectory(prefix="checkpoint-", dir=scratch) as links:
        with _locked(scratch):
            is_there = download.exists()
            if is_there:
                shutil.copytree(download, links, copy_function=os.link, dirs_exist_ok=True)
        if not is_there:
            yield None
            return
        try:
            yield links
        finally:
            with _locked(scratch):
                shutil.rmtree(download, ignore_errors=True)


@contextmanager
def _locked(scratch: Path) -> Iterator[None]:
    """The wait has the watchdog's deadline, as the program's own download would."""
    with (scratch / _LOCK).open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _folder_for(checkpoint_path: str, scratch: Path) -> Path:
    return scratch / f"prefetch-{checksum(checkpoint_path):08x}"
