"""Copy a checkpoint to storage, and know that it has arrived.

``pyarrow.fs.copy_files``, which Ray uploads with, drops the error of a file that fails as it is closed. That is
when an object store reports one.
"""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from raytrack._log import logger
from raytrack.engine import manifests
from raytrack.engine.manifests import Files
from raytrack.engine.ports import Clock
from raytrack.store.folder import CHUNK, Folder

PATIENCE_SECONDS = 45.0
_T = TypeVar("_T")


class Patience:
    """Retries for ``PATIENCE_SECONDS``. Once that was in vain, each save gets two tries until one succeeds."""

    def __init__(self, clock: Clock = time) -> None:
        self._clock = clock
        self._exhausted = False

    def keep_trying(self, what: str, attempt: Callable[[], _T], agree: Callable[[bool], bool] = bool) -> _T:
        """``agree`` makes the ranks give up together."""
        deadline = self._clock.monotonic() + (0 if self._exhausted else PATIENCE_SECONDS)
        pause, tries = 0.25, 0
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


class Upload:
    """Call it until it returns. A file that has arrived is not sent again."""

    def __init__(self, source: Folder, target: Folder, manifest: Files) -> None:
        self._source, self._target, self.manifest = source, target, manifest
        self._folders = [source.relative(entry) for entry in source.entries(recursive=True) if not entry.is_file]
        self._sent: set[str] = set()

    def __call__(self) -> None:
        target = self._target
        target.create()
        for name in self._folders:
            target.filesystem.create_dir((target / name).path)
        with ThreadPoolExecutor(8) as pool:
            copies = [pool.submit(self._copy, name) for name in self.manifest.keys() - self._sent]
        for copy in copies:
            copy.result()
        found = target.sizes()
        self._sent = {name for name in self._sent if found.get(name) == self.manifest[name]}
        if self.manifest and (problem := manifests.damage(self.manifest, found)):
            raise OSError(problem)

    def _copy(self, name: str) -> None:
        source, target = self._source / name, self._target / name
        if source.is_local and target.is_local:
            target.filesystem.copy_file(source.path, target.path)
        else:
            with (
                source.filesystem.open_input_stream(source.path, compression=None) as reader,
                target.filesystem.open_output_stream(target.path, compression=None) as writer,
            ):
                while chunk := reader.read_buffer(CHUNK):
                    writer.write(chunk)
        self._sent.add(name)
