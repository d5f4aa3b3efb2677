"""The few storage operations that raytrack needs, on any pyarrow filesystem."""

import posixpath
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import IO, TypeVar

from pyarrow.fs import FileInfo, FileSelector, FileSystem, FileType

PARTIAL = ".partial"
CHUNK = 16 * 2**20
_THREADS = 16
_T = TypeVar("_T")
_R = TypeVar("_R")


@dataclass(frozen=True, eq=False)
class Folder:
    filesystem: FileSystem
    path: str

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.filesystem, f"{self.path}/{name}")

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def is_local(self) -> bool:
        return bool(self.filesystem.type_name == "local")

    @property
    def is_bucket(self) -> bool:
        return self.filesystem.type_name in ("s3", "gcs")

    def entries(self, recursive: bool = False) -> list[FileInfo]:
        return self.filesystem.get_file_info(FileSelector(self.path, allow_not_found=True, recursive=recursive))

    def files(self) -> list[str]:
        return sorted(entry.base_name for entry in self.entries() if entry.is_file)

    def folders(self) -> list[str]:
        return sorted(entry.base_name for entry in self.entries() if entry.type == FileType.Directory)

    def relative(self, entry: FileInfo) -> str:
        """A filesystem may list a path as it was given, or normalised and with a root before it."""
        if entry.path.startswith(f"{self.path}/"):
            return str(entry.path.removeprefix(self.path).lstrip("/"))
        own = "/".join(part for part in posixpath.normpath(self.path).split("/") if part not in ("", ".."))
        if name := f"/{posixpath.normpath(entry.path)}".partition(f"/{own}/")[2]:
            return name
        raise OSError(f"the filesystem lists {entry.path} as a file of {self.path}")

    def sizes(self) -> dict[str, int]:
        """The size of every file below this folder, by relative path."""
        return {self.relative(entry): entry.size for entry in self.entries(recursive=True) if entry.is_file}

    def has(self, name: str) -> bool:
        return bool(self.filesystem.get_file_info(f"{self.path}/{name}").type != FileType.NotFound)

    def create(self) -> None:
        """Make the folder ready for files. A bucket needs nothing, and pyarrow would make a request for each level."""
        if not self.is_bucket:
            self.filesystem.create_dir(self.path)

    def read(self, name: str) -> bytes:
        with self.filesystem.open_input_stream(f"{self.path}/{name}", compression=None) as stream:
            return bytes(stream.read())

    def write(self, name: str, data: bytes | IO[bytes]) -> None:
        """Store a whole file or none of it: by a rename on local disk, by one upload anywhere else."""
        target = f"{self.path}/{name}"
        with self.filesystem.open_output_stream(target + PARTIAL * self.is_local, compression=None) as stream:
            if isinstance(data, bytes):
                stream.write(data)
            else:
                shutil.copyfileobj(data, stream, CHUNK)
        if self.is_local:
            try:
                self.filesystem.move(target + PARTIAL, target)
            except OSError as error:
                raise OSError(
                    f"{error}. raytrack needs a folder in which files can be renamed. If this is a mounted bucket, "
                    "give the bucket's URI as the storage_path, as in s3://bucket/runs"
                ) from error

    def delete_file(self, name: str) -> None:
        self.filesystem.delete_file(f"{self.path}/{name}")

    def delete_folder(self, name: str) -> None:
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
