"""The few storage operations that raytrack needs, on any pyarrow filesystem."""

import io
import posixpath
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, TypeVar

from pyarrow.fs import FileInfo, FileSelector, FileSystem, FileType, FSSpecHandler, SubTreeFileSystem

from raytrack.store import disk

PARTIAL = ".partial"
_THREADS = 16
_T = TypeVar("_T")
_R = TypeVar("_R")


def is_full(error: object) -> bool:
    """Tell whether an error means a full disk. It goes by the words, as pyarrow or another rank may drop the number."""
    return any(words in str(error).lower() for words in ("no space left", "disk quota exceeded"))


def path_inside(folder: Path, name: str) -> Path:
    """Join a name that came from storage. A key in a bucket may have ``..`` in it."""
    if ".." in Path(name).parts or Path(name).is_absolute():
        raise ValueError(f"the checkpoint has a file named {name}, which would lie outside the folder")
    return folder / name


@dataclass(frozen=True, eq=False)
class Folder:
    """A path on a filesystem. ``guard`` is called before each write or deletion below it, and raises to forbid that."""

    filesystem: FileSystem
    path: str
    guard: Callable[[], object] = bool

    def __truediv__(self, name: str) -> "Folder":
        return replace(self, path=f"{self.path}/{name}")

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> "Folder":
        """The folder that holds this one. The guard is for this one alone, so the parent has none."""
        return Folder(self.filesystem, self.path.rpartition("/")[0])

    @property
    def is_local(self) -> bool:
        return bool(self.filesystem.type_name == "local")

    @property
    def is_on_disk(self) -> bool:
        """Whether a power cut can lose what was written here. A bucket has a file for good once it has taken it."""
        return disk.path_on_disk(self.filesystem, self.path) is not None

    @property
    def store(self) -> str:
        """pyarrow's name for the kind of storage, such as ``s3``, ``gcs`` or ``abfs``."""
        if isinstance(self.filesystem, SubTreeFileSystem):
            return str(self.filesystem.base_fs.type_name)
        return str(self.filesystem.type_name)

    @property
    def is_bucket(self) -> bool:
        return self.store in ("s3", "gcs", "abfs")

    def entries(self, recursive: bool = False) -> dict[str, FileInfo]:
        """List the files and folders here, by relative path."""
        selector = FileSelector(self.path, allow_not_found=True, recursive=recursive)
        entries = {}
        for entry in self._fresh().get_file_info(selector):
            name = self._relative(entry)
            if recursive or "/" not in name:  # adlfs answers a shallow listing with the whole tree.
                entries[name] = entry
        return entries

    def files(self) -> list[str]:
        return sorted(name for name, entry in self.entries().items() if entry.is_file)

    def folders(self) -> list[str]:
        """List the folders here. On GCS, and perhaps on a user's own filesystem, one shows only in its files' paths."""
        entries = self.entries(recursive=self.store not in ("local", "s3", "abfs"))
        inside = [name for name, entry in entries.items() if "/" in name or entry.type == FileType.Directory]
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
        if isinstance(data, bytes):
            data = io.BytesIO(data)
        try:
            if self.is_local:
                self._copy(data, target + PARTIAL)
                self.filesystem.move(target + PARTIAL, target)
            else:
                self._copy(data, target)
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

    def _copy(self, data: IO[bytes], path: str) -> None:
        with self.filesystem.open_output_stream(path, compression=None) as stream:
            shutil.copyfileobj(data, stream)

    def _fresh(self) -> FileSystem:
        """Return the filesystem with no cache. fsspec remembers names and sizes, which other processes change."""
        handler = getattr(self.filesystem, "handler", None)
        if isinstance(handler, FSSpecHandler):
            handler.fs.invalidate_cache()
        return self.filesystem

    def _relative(self, entry: FileInfo) -> str:
        """Return an entry's path from this folder.

        A filesystem may list a path as it was given, or normalised and with a root before it.
        """
        if f"{entry.path}/".startswith(f"{self.path}/"):
            return str(entry.path.removeprefix(self.path).strip("/"))
        prefix = "/"
        for part in posixpath.normpath(self.path).split("/"):
            if part not in ("", ".."):
                prefix += f"{part}/"
        listed = f"/{posixpath.normpath(entry.path)}/"
        if prefix not in listed:
            raise OSError(f"the filesystem lists {entry.path} as a file of {self.path}")
        return listed.partition(prefix)[2].strip("/")
