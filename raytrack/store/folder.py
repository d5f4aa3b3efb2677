"""The few storage operations that raytrack needs, on any pyarrow filesystem."""

import io
import posixpath
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import IO, TypeVar

from pyarrow.fs import FileInfo, FileSelector, FileSystem, FileType, FSSpecHandler, SubTreeFileSystem

from raytrack.store import disk

PARTIAL = ".partial"
_THREADS = 16
_T = TypeVar("_T")
_R = TypeVar("_R")


def is_full(error: object) -> bool:
    """By its words, as an error that came through pyarrow or from another rank may have lost its number."""
    return any(words in str(error).lower() for words in ("no space left", "disk quota exceeded"))


@dataclass(frozen=True, eq=False)
class Folder:
    """``guard`` is called before each write or deletion in it, at any depth, and raises to forbid that."""

    filesystem: FileSystem
    path: str
    guard: Callable[[], object] = bool

    def __truediv__(self, name: str) -> "Folder":
        return replace(self, path=f"{self.path}/{name}")

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def is_local(self) -> bool:
        return bool(self.filesystem.type_name == "local")

    @property
    def is_on_disk(self) -> bool:
        """Whether a power cut can lose what was written here. A bucket has a file for good once it has taken it."""
        return disk.path_on_disk(self.filesystem, self.path) is not None

    @property
    def store(self) -> str:
        """pyarrow's name for it, such as ``s3``, ``gcs`` or ``abfs``."""
        inner = self.filesystem.base_fs if isinstance(self.filesystem, SubTreeFileSystem) else self.filesystem
        return str(inner.type_name)

    @property
    def is_bucket(self) -> bool:
        return self.store in ("s3", "gcs", "abfs")

    def entries(self, recursive: bool = False) -> dict[str, FileInfo]:
        """By relative path. adlfs answers a shallow listing with the whole tree."""
        found = self._fresh().get_file_info(FileSelector(self.path, allow_not_found=True, recursive=recursive))
        return {name: entry for entry in found if "/" not in (name := self._relative(entry)) or recursive}

    def files(self) -> list[str]:
        return sorted(name for name, entry in self.entries().items() if entry.is_file)

    def folders(self) -> list[str]:
        """On GCS, and perhaps behind a user's own filesystem, a folder shows only in the paths of its files."""
        found = self.entries(recursive=self.store not in ("local", "s3", "abfs"))
        inside = [name for name, entry in found.items() if "/" in name or entry.type == FileType.Directory]
        return sorted({name.partition("/")[0] for name in inside} - {""})

    def sizes(self) -> dict[str, int]:
        """The size of every file below this folder, by relative path."""
        return {name: entry.size for name, entry in self.entries(recursive=True).items() if entry.is_file}

    def has(self, name: str) -> bool:
        return bool(self._fresh().get_file_info(f"{self.path}/{name}").type != FileType.NotFound)

    def create(self) -> None:
        """Make the folder ready for files. A bucket needs nothing, and pyarrow would make a request for each level."""
        if not self.is_bucket:
            self.filesystem.create_dir(self.path)

    def read(self, name: str) -> bytes:
        with self._fresh().open_input_stream(f"{self.path}/{name}", compression=None) as stream:
            return bytes(stream.read())

    def write(self, name: str, data: bytes | IO[bytes]) -> None:
        """Store a whole file or none of it, by a rename or by one upload. On Azure it is empty in between."""
        self.guard()
        target = f"{self.path}/{name}"
        try:
            with self.filesystem.open_output_stream(target + PARTIAL * self.is_local, compression=None) as stream:
                shutil.copyfileobj(io.BytesIO(data) if isinstance(data, bytes) else data, stream)
            if self.is_local:
                self.filesystem.move(target + PARTIAL, target)
        except OSError as error:
            if not is_full(error):
                raise
            self.discard([name + PARTIAL])
            advice = "Free a few megabytes there, or move the experiment to a larger disk and resume it there"
            raise OSError(error.errno, f"No space left for {target}. {advice}") from error

    def sync(self, names: Iterable[str]) -> None:
        """Wait until these files and folders would outlast a power cut. Call it before deleting what they replace."""
        root = disk.path_on_disk(self.filesystem, self.path)
        if root is not None:
            disk.sync(root, names)

    def delete_file(self, name: str) -> None:
        self.guard()
        self.filesystem.delete_file(f"{self.path}/{name}")

    def discard(self, names: Iterable[str]) -> None:
        """Delete files that are of no use, as far as storage lets us."""
        for name in names:
            with suppress(OSError):
                self.delete_file(name)

    def delete_folder(self, name: str) -> None:
        self.guard()
        try:
            self.filesystem.delete_dir(f"{self.path}/{name}")
        except OSError:
            if self.has(name):
                raise

    def each(self, work: Callable[[_T], _R], items: Sequence[_T]) -> Iterator[_R]:
        """``map``, a few at a time where the time is mostly latency."""
        if self.is_local or len(items) < 2:
            yield from map(work, items)
            return
        with ThreadPoolExecutor(_THREADS) as pool:
            for start in range(0, len(items), 4 * _THREADS):
                yield from pool.map(work, items[start : start + 4 * _THREADS])

    def _fresh(self) -> FileSystem:
        """fsspec remembers names and sizes, which other processes change."""
        if isinstance(handler := getattr(self.filesystem, "handler", None), FSSpecHandler):
            handler.fs.invalidate_cache()
        return self.filesystem

    def _relative(self, entry: FileInfo) -> str:
        """A filesystem may list a path as it was given, or normalised and with a root before it."""
        if f"{entry.path}/".startswith(f"{self.path}/"):
            return str(entry.path.removeprefix(self.path).strip("/"))
        own = "/".join(part for part in posixpath.normpath(self.path).split("/") if part not in ("", ".."))
        _, found, name = f"/{posixpath.normpath(entry.path)}/".partition(f"/{own}/" if own else "/")
        if not found:
            raise OSError(f"the filesystem lists {entry.path} as a file of {self.path}")
        return name.strip("/")
