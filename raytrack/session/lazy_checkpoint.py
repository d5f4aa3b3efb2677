"""What a command's program has in place of Ray's ``Checkpoint``, as importing Ray takes seconds on every rank."""

import json
import os
import pickle
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from pyarrow.fs import FileSystem

from raytrack.engine.manifests import METADATA
from raytrack.inside import notes
from raytrack.session import prefetch
from raytrack.store.folder import Folder


@dataclass(frozen=True)
class LazyCheckpoint:
    """It has the methods of Ray's, and imports Ray only to copy files.

    ``pickled`` is Ray's own object for the same folder. All ranks that have it share one download on their node.
    """

    path: str
    filesystem: FileSystem
    pickled: bytes | None = field(default=None, repr=False, compare=False)

    @contextmanager
    def as_directory(self) -> Iterator[str]:
        if self._folder().is_local:
            yield self.path
            return
        with ExitStack() as downloads:
            folder = None
            if notes.SCRATCH in os.environ:
                folder = downloads.enter_context(prefetch.lent(self.path, notes.scratch()))
            if folder is None:
                folder = downloads.enter_context(self._rays().as_directory())
            yield folder

    def to_directory(self, path: Any = None) -> str:
        return str(self._rays().to_directory(path))

    def get_metadata(self) -> dict[str, Any]:
        if not self._folder().has(METADATA):
            return {}
        return dict(json.loads(self._folder().read(METADATA)))

    def set_metadata(self, metadata: dict[str, Any]) -> None:
        # Not by a rename, as another rank may be listing this folder and would try to upload the temporary file.
        with self.filesystem.open_output_stream(f"{self.path}/{METADATA}") as file:
            file.write(json.dumps(metadata).encode())

    def update_metadata(self, metadata: dict[str, Any]) -> None:
        self.set_metadata(self.get_metadata() | metadata)

    def _folder(self) -> Folder:
        return Folder(self.filesystem, self.path)

    def _rays(self) -> Any:
        if self.pickled is not None:
            return pickle.loads(self.pickled)
        from ray.tune import Checkpoint

        return Checkpoint(self.path, self.filesystem)
