"""A user's own filesystem, with no rename or append, that can crash or fail at any operation."""

import io

import pyarrow as pa
from pyarrow.fs import FileSelector, FileSystemHandler, LocalFileSystem, PyFileSystem, SubTreeFileSystem


class Crash(BaseException):
    """Stands for SIGKILL: nothing catches it, and nothing reaches storage after it."""


class Faulty(FileSystemHandler):
    def __init__(self, root):
        self.disk = SubTreeFileSystem(str(root), LocalFileSystem())
        self.operations = []
        self.crash_at = None
        self.gate = None  # Called before each write of a checkpoint's file. It may wait, or raise.
        self.full = None  # Writes to paths with this in them fail as they are opened.
        self.refused = None  # These fail as they are closed, which is when an object store says so.

    @property
    def filesystem(self):
        return PyFileSystem(self)

    def _note(self, operation, path):
        if self.crash_at is not None and len(self.operations) >= self.crash_at:
            raise Crash
        self.operations.append((operation, path))

    def __eq__(self, other):
        return self is other

    def get_type_name(self):
        return "faulty"

    def normalize_path(self, path):
        return path

    def get_file_info(self, paths):
        return self.disk.get_file_info(paths)

    def get_file_info_selector(self, selector):
        self._note("list", selector.base_dir)
        return self.disk.get_file_info(selector)

    def create_dir(self, path, recursive):
        self._note("create", path)
        self.disk.create_dir(path, recursive=recursive)

    def delete_dir(self, path):
        for entry in self.disk.get_file_info(FileSelector(path)):
            (self.delete_file if entry.is_file else self.delete_dir)(entry.path)
        self._note("delete", path)
        self.disk.delete_dir(path)

    def delete_file(self, path):
        self._note("delete", path)
        self.disk.delete_file(path)

    def open_input_stream(self, path):
        self._note("read", path)
        return self.disk.open_input_file(path)

    open_input_file = open_input_stream

    def open_output_stream(self, path, metadata):
        if self.full and self.full in path:
            raise OSError(28, "No space left on device")
        self._note("write", path)
        if self.gate and "checkpoint_" in path:
            self.gate(path)
        return pa.PythonFile(_Upload(self.disk, path, self.refused and self.refused in path), "w")

    def _refuse(self, *args, **kwargs):
        raise AssertionError("an object store cannot do this")

    move = copy_file = open_append_stream = delete_dir_contents = delete_root_dir_contents = _refuse


class _Upload(io.BytesIO):
    def __init__(self, disk, path, refused):
        super().__init__()
        self.disk, self.path, self.refused = disk, path, refused

    def close(self):
        if self.refused and not self.closed:
            super().close()
            raise OSError("AWS Error ACCESS_DENIED during CompleteMultipartUpload")
        if not self.closed:
            with self.disk.open_output_stream(self.path, compression=None) as stream:
                stream.write(self.getvalue())
        super().close()
