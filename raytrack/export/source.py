"""Read a checkpoint's files, on a disk or in a bucket. Only what is asked for is fetched."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Protocol

from raytrack.engine.manifests import METADATA, Files
from raytrack.store.folder import Folder, path_inside

BLOCK_BYTES = 16 * 2**20


class Progress(Protocol):
    def step(self, doing: str, total_bytes: int = 0) -> None:
        """Begin the next step."""

    def advance(self, byte_count: int) -> None:
        """Count bytes of the present step."""


@dataclass(frozen=True)
class Source:
    """A folder, and the ``files`` that it had when the export began. A running sweep may delete them at any time."""

    folder: Folder
    files: Files
    scratch: Path
    progress: Progress

    def below(self, name: str) -> "Source":
        """Return a folder in this one. An empty name is this one."""
        if not name:
            return self
        prefix = f"{name}/"
        files = {path.removeprefix(prefix): size for path, size in self.files.items() if path.startswith(prefix)}
        return Source(self.folder / name, files, self.scratch / name, self.progress)

    def json(self, name: str) -> dict[str, Any] | None:
        """Read a JSON file, if there is one of that name."""
        if name not in self.files:
            return None
        try:
            return dict(json.loads(self.folder.read(name)))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{self.folder.path}/{name} is damaged: {error}") from None

    def on_disk(self, names: list[str]) -> Path:
        """Return a local folder that has these files, for a library that reads only paths."""
        if self.folder.is_local:
            return Path(self.folder.path)
        self.progress.step("Fetching the checkpoint", sum(self.files[name] for name in names))
        for name in names:
            self._copy(name, path_inside(self.scratch, name), self.progress.advance)
        return self.scratch

    def copy_checked(self, targets: Mapping[str, str], folder: Path) -> None:
        """Copy each file to its name in ``folder``, and then read the copies back."""
        total = sum(self.files[name] for name in targets)
        self.progress.step("Copying the files", total)
        digests = {}
        for name, target in targets.items():
            digests[name] = self._copy(name, path_inside(folder, target), self.progress.advance)
        self.progress.step("Checking the copies", total)
        for name, target in targets.items():
            digest = hashlib.sha256()
            with open(folder / target, "rb") as copy:
                for block in _blocks(copy):
                    digest.update(block)
                    self.progress.advance(len(block))
            if digest.digest() != digests[name]:
                raise OSError(f"the exported {target} differs from the checkpoint's. Check the disk, and export again.")

    def copy(self, names: list[str], folder: Path) -> None:
        """Copy small files."""
        for name in names:
            self._copy(name, path_inside(folder, name), lambda byte_count: None)

    def _copy(self, name: str, target: Path, advance: Callable[[int], None]) -> bytes:
        """Copy a file, and return the digest of what was read."""
        path = (self.folder / name).path
        digest = hashlib.sha256()
        target.parent.mkdir(parents=True, exist_ok=True)
        with self.folder.filesystem.open_input_stream(path, compression=None) as stream, open(target, "wb") as copy:
            for block in _blocks(stream):
                copy.write(block)
                digest.update(block)
                advance(len(block))
        size = target.stat().st_size
        if size != self.files[name] and name != METADATA:
            raise OSError(f"{path} gave {size:,} bytes, and not its {self.files[name]:,}")
        return digest.digest()


def _blocks(stream: IO[bytes]) -> Iterator[bytes]:
    while block := stream.read(BLOCK_BYTES):
        yield block
