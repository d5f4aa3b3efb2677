"""Copy a checkpoint to storage, and know that it has arrived.

``pyarrow.fs.copy_files``, which Ray uploads with, drops the error of a file that fails as it is closed. That is
when an object store reports one.
"""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from raytrack._log import logger
from raytrack.engine import manifests
from raytrack.engine.manifests import Files
from raytrack.engine.ports import Clock
from raytrack.store.folder import Folder

PATIENCE_SECONDS = 45.0
# pyarrow's S3 stream copies what it is given into a queue of uploads that has no limit. A flush waits for that queue.
FLUSH_BYTES = 64 * 2**20
S3_FILE_BYTES = 10_000 * 10 * 2**20  # S3 takes 10,000 parts, and pyarrow's have 10 MiB.
_CHUNK = 2 * 2**20
_THREADS = 8
_T = TypeVar("_T")


class Patience:
    """Retries for ``PATIENCE_SECONDS``. Once that was in vain, each save gets two tries until one succeeds."""

    def __init__(self, clock: Clock = time) -> None:
        self._clock = clock
        self._exhausted = False

    def keep_trying(self, what: str, attempt: Callable[[], _T], agree: Callable[[bool], bool] = bool) -> _T:
        """Call ``attempt`` until it returns, or patience runs out. ``agree`` makes the ranks give up together."""
        deadline = self._clock.monotonic()
        if not self._exhausted:
            deadline += PATIENCE_SECONDS
        pause = 0.25
        tries = 0
        while True:
            try:
                result = attempt()
            except Exception as error:  # A user's own filesystem can raise anything.
                tries += 1
                if agree(tries > 1 and self._clock.monotonic() >= deadline):
                    self._exhausted = True
                    raise
                if tries == 1:
                    logger.warning(f"Could not store {what}: {error}. It is retried.")
                self._clock.sleep(pause)
                pause = min(2 * pause, 4)
            else:
                self._exhausted = False
                return result


def require_room_for(files: Files, target: Folder) -> None:
    for name, size in files.items():
        if target.store == "s3" and size > S3_FILE_BYTES:
            raise ValueError(
                f"{name} has {size / 2**30:.1f} GiB, and pyarrow can send S3 no file of over "
                f"{S3_FILE_BYTES / 2**30:.1f} GiB. Save it in shards."
            )


class Upload:
    """A copy of one folder's files to another. Call it until it returns. A file that has arrived is not sent again.

    With ``link``, nothing will change the source's files, so a target on the same disk can share them.
    """

    def __init__(self, source: Folder, target: Folder, manifest: Files, link: bool = False) -> None:
        self._source = source
        self._target = target
        self._manifest = manifest
        self._link = link
        self._folders = [name for name, entry in source.entries(recursive=True).items() if not entry.is_file]
        self._sent: set[str] = set()
        large = sum(size > FLUSH_BYTES // _THREADS for size in manifest.values())
        self._chunks_between_flushes = FLUSH_BYTES // _CHUNK // max(1, min(large, _THREADS))

    def __call__(self) -> None:
        target = self._target
        target.create()
        for name in self._folders:
            target.filesystem.create_dir((target / name).path)
        if self._link and target.is_local:
            for name in self._manifest.keys() - self._sent:
                self._try_link(name)
        with ThreadPoolExecutor(_THREADS) as pool:
            copies = [pool.submit(self._copy, name) for name in self._manifest.keys() - self._sent]
        for copy in copies:
            copy.result()
        arrived = target.sizes()
        self._sent = {name for name in self._sent if arrived.get(name) == self._manifest[name]}
        if self._manifest:
            problem = manifests.damage(self._manifest, arrived)
            if problem:
                raise OSError(problem)

    def withdraw(self) -> None:
        self._sent.clear()
        self._target.discard(self._manifest)

    def _try_link(self, name: str) -> None:
        target = Path((self._target / name).path)
        target.unlink(missing_ok=True)  # A copy onto an earlier try's link would empty the source.
        with suppress(OSError):
            os.link((self._source / name).path, target)
            self._sent.add(name)

    def _copy(self, name: str) -> None:
        source = self._source / name
        target = self._target / name
        size = _CHUNK
        if target.store == "gcs":  # There each write is a request, and nothing is queued.
            size *= 8
        with (
            source.filesystem.open_input_stream(source.path, compression=None) as reader,
            target.filesystem.open_output_stream(target.path, compression=None) as writer,
        ):
            for count, chunk in enumerate(iter(lambda: reader.read(size), b""), 1):
                writer.write(chunk)
                if count % self._chunks_between_flushes == 0:
                    writer.flush()
        self._sent.add(name)
