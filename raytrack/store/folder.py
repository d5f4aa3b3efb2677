"""The few storage operations that raytrack needs, on any pyarrow filesystem."""

from dataclasses import dataclass

from pyarrow.fs import FileInfo, FileSelector, FileSystem, FileType

PARTIAL = ".partial"


@dataclass(frozen=True, eq=False)
class Folder:
    filesystem: FileSystem
    path: str

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.filesystem, f"{self.path}/{name}")

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    def entries(self, recursive: bool = False) -> list[FileInfo]:
        return self.filesystem.get_file_info(FileSelector(self.path, allow_not_found=True, recursive=recursive))

    def files(self) -> list[str]:
        return sorted(entry.base_name for entry in self.entries() if entry.is_file)

    def folders(self) -> list[str]:
        return sorted(entry.base_name for entry in self.entries() if entry.type == FileType.Directory)

    def sizes(self) -> dict[str, int]:
        """The size of every file below this folder, by relative path."""
        start = len(self.path) + 1
        return {entry.path[start:]: entry.size for entry in self.entries(recursive=True) if entry.is_file}

    def has(self, name: str) -> bool:
        return bool(self.filesystem.get_file_info(f"{self.path}/{name}").type != FileType.NotFound)

    def create(self) -> None:
        self.filesystem.create_dir(self.path)

    def read(self, name: str) -> bytes:
        with self.filesystem.open_input_stream(f"{self.path}/{name}", compression=None) as stream:
            return bytes(stream.read())

    def write(self, name: str, data: bytes) -> None:
        """Store a whole file or none of it: by a rename on local disk, by one upload anywhere else."""
        target = f"{self.path}/{name}"
        local = self.filesystem.type_name == "local"
        with self.filesystem.open_output_stream(target + PARTIAL * local, compression=None) as stream:
            stream.write(data)
        if local:
            self.filesystem.move(target + PARTIAL, target)

    def delete_file(self, name: str) -> None:
        self.filesystem.delete_file(f"{self.path}/{name}")

    def delete_folder(self, name: str) -> None:
        if self.has(name):
            self.filesystem.delete_dir(f"{self.path}/{name}")
