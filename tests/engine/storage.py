"""Storage in memory, which each driver reaches over a connection that can fail, and die, at any operation."""

import errno
import io
from typing import NamedTuple

from pyarrow.fs import FileType


class Crash(BaseException):
    """Stands for SIGKILL: nothing catches it, and nothing reaches storage after it."""


class Entry(NamedTuple):
    path: str
    type: FileType
    size: int = 0
    mtime_ns: int = 0

    @property
    def is_file(self):
        return self.type == FileType.File

    @property
    def base_name(self):
        return self.path.rpartition("/")[2]


class Connection:
    """What ``Folder`` uses of a filesystem. ``world`` has the files, the clock and the dice, and hears of changes."""

    type_name = "local"  # On any other, raytrack reads on several threads, and a seed would not fix the order.

    def __init__(self, world, faulty=True):
        self.world, self.files, self.faulty = world, world.files, faulty
        self.dead = False

    def _operate(self):
        if self.faulty and not self.dead:
            self.dead = self.world.chance("crash")
        if self.dead:
            raise Crash
        if self.faulty and (self.world.outage or self.world.chance("failure")):
            raise OSError("503 Slow Down")

    def get_file_info(self, what):
        self._operate()
        prefix = f"{what if isinstance(what, str) else what.base_dir}/"
        below = [path for path in self.files if path.startswith(prefix)]
        if isinstance(what, str):
            return Entry(
                what, FileType.File if what in self.files else FileType.Directory if below else FileType.NotFound
            )
        entries = {}
        for path in below:
            first, deeper, _ = path[len(prefix) :].partition("/")
            if deeper:
                entries[prefix + first] = Entry(prefix + first, FileType.Directory)
            if what.recursive or not deeper:
                data, at = self.files[path]
                entries[path] = Entry(path, FileType.File, len(data), int(at * 1e9))
        return list(entries.values())

    def create_dir(self, path):
        self._operate()

    def open_input_stream(self, path, compression):
        self._operate()
        if path not in self.files:
            raise FileNotFoundError(path)
        return io.BytesIO(self.files[path][0])

    def open_output_stream(self, path, compression):
        self._operate()
        if self.faulty and self.world.disk_is_full:
            raise OSError(errno.ENOSPC, "No space left on device")
        return _Upload(self, path)

    def move(self, source, target):
        self._operate()
        self.files[target] = self.files.pop(source)
        self.world.written(self, target)
        if self.faulty and self.world.chance("failure"):
            raise OSError("timed out, though the request went through")

    def delete_file(self, path):
        self._operate()
        if self.files.pop(path, None) is None:
            raise FileNotFoundError(path)
        self.world.deleted(self, path)

    def delete_dir(self, folder):
        self._operate()
        for path in [path for path in self.files if path.startswith(f"{folder}/")]:
            self.delete_file(path)


class Beside(Connection):
    """It dies with ``main`` and fails in an outage, and throws no dice."""

    def __init__(self, main):
        super().__init__(main.world, faulty=False)
        self.main = main

    def _operate(self):
        if self.main.dead:
            raise Crash
        if self.world.outage:
            raise OSError("503 Slow Down")


class _Upload(io.BytesIO):
    def __init__(self, connection, path):
        super().__init__()
        self.connection, self.path = connection, path

    def __exit__(self, *error):
        self.connection._operate()
        self.connection.files[self.path] = self.getvalue(), self.connection.world.now
