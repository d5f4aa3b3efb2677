"""DCP's file writer and reader, on a pyarrow filesystem. They are made the way DCP makes its own for fsspec."""

import contextlib
import io
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import pyarrow as pa
import torch
from torch.distributed.checkpoint import (
    FileSystemReader,
    FileSystemWriter,
    LoadPlan,
    LoadPlanner,
    SavePlan,
    SavePlanner,
    WriteItem,
)
from torch.distributed.checkpoint.filesystem import FileSystemBase
from torch.distributed.checkpoint.planner import LoadItemType, ReadItem

from raytrack.store.folder import Folder, is_full
from raytrack.store.uploads import FLUSH_BYTES, require_room_for

METADATA = ".metadata"
# torch makes a dozen tiny writes or reads for each tensor. Unbuffered, each would be a wait for the GIL, or a request.
BUFFER_BYTES = 256 * 2**10
FILE_BYTES = 64 * 2**30  # Well within what S3 takes in one file.
READERS = 8
BATCH_BYTES = 8 * 2**20


class Writer(FileSystemWriter):
    """Writes one rank's files into a folder. ``sizes`` has those that it has written."""

    def __init__(self, folder: Folder) -> None:
        # A pyarrow stream cannot be fsynced, and DCP would sync the whole machine instead. Copying ahead uses the GPU.
        super().__init__(folder.path, sync_files=False, per_thread_copy_ahead=0)
        self.sizes: dict[str, int] = {}
        self.fs = _Files(folder, self.sizes)
        self.path = ""
        self._folder = folder

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> torch.futures.Future:
        """Write the items in files of a bounded size. DCP would put all of a rank's in one."""
        results = []
        for number, items in enumerate(self._split_into_files(plan, planner)):
            prefix = plan.storage_data.prefix
            if number > 0:
                prefix += f"{number}_"
            file_plan = replace(plan, items=items, storage_data=replace(plan.storage_data, prefix=prefix))
            results += super().write_data(file_plan, planner).wait()
        written = torch.futures.Future()
        written.set_result(results)
        return written

    def _split_into_files(self, plan: SavePlan, planner: SavePlanner) -> list[list[WriteItem]]:
        files: list[list[WriteItem]] = [[]]
        filled = 0
        for item in plan.items:
            size = _size_of(planner.resolve_data(item))
            require_room_for({item.index.fqn: size}, self._folder)
            if filled and filled + size > FILE_BYTES:
                files.append([])
                filled = 0
            files[-1].append(item)
            filled += size
        return files


def _size_of(data: torch.Tensor | io.BytesIO) -> int:
    if isinstance(data, io.BytesIO):
        return len(data.getvalue())
    return data.nbytes


class Reader(FileSystemReader):
    def __init__(self, folder: Folder) -> None:
        super().__init__(folder.path)
        self.fs = _Files(folder, {})
        self.path = ""

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> torch.futures.Future:
        """Read the tensors on several threads. DCP would read one at a time, each in several requests."""
        read = super().read_data
        is_inferring = torch.is_inference_mode_enabled()

        def read_batch(items: list[ReadItem]) -> None:
            with torch.inference_mode(is_inferring):
                read(replace(plan, items=items), planner).wait()

        batches = self._split_into_batches([item for item in plan.items if item.type != LoadItemType.BYTE_IO])
        if len(batches) == 1:
            return read(plan, planner)
        with ThreadPoolExecutor(READERS, "raytrack-load") as pool:
            list(pool.map(read_batch, batches))
        # Plain values are unpickled on this thread.
        values = [item for item in plan.items if item.type == LoadItemType.BYTE_IO]
        return read(replace(plan, items=values), planner)

    def _split_into_batches(self, tensors: list[ReadItem]) -> list[list[ReadItem]]:
        batches: list[list[ReadItem]] = [[]]
        filled = 0
        for item in tensors:
            if filled >= BATCH_BYTES:
                batches.append([])
                filled = 0
            batches[-1].append(item)
            filled += self.storage_data[item.storage_index].length
        return batches


class _Files(FileSystemBase):
    """The files of one folder. DCP's paths are names in it, so a checkpoint does not record where it was written."""

    def __init__(self, folder: Folder, sizes: dict[str, int]) -> None:
        self._folder = folder
        self._sizes = sizes
        self._metadata = io.BytesIO()

    @contextlib.contextmanager
    def create_stream(self, path: str, mode: str) -> Iterator[io.IOBase]:
        filesystem = self._folder.filesystem
        target = (self._folder / path).path
        if path.endswith(".tmp"):  # DCP renames its metadata into place, which not every store can do.
            yield self._metadata
            return
        if mode == "rb":
            with io.BufferedReader(filesystem.open_input_file(target), BUFFER_BYTES) as stream:
                yield stream
            return
        try:
            with filesystem.open_output_stream(target, compression=None) as output:
                sink = _Sink(output)
                with io.BufferedWriter(sink, BUFFER_BYTES) as buffered:
                    yield buffered
                if sink.error:
                    raise sink.error
        except OSError as error:
            if is_full(error):  # The next try writes every file again, and until then the journal needs the room.
                self._folder.discard(self._folder.sizes())
            raise
        self._sizes[path] = sink.tell()

    def rename(self, path: str, new_path: str) -> None:
        self._folder.write(new_path, self._metadata.getvalue())
        self._sizes[new_path] = self._metadata.tell()

    def concat_path(self, path: str, suffix: str) -> str:
        return suffix

    def init_path(self, path: str) -> str:
        return path

    def mkdir(self, path: str) -> None:
        self._folder.create()

    def exists(self, path: str) -> bool:
        return self._folder.has(path)

    def rm_file(self, path: str) -> None:
        self._folder.delete_file(path)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str) -> bool:
        return False


class _Sink(io.RawIOBase):
    """Passes bytes to storage, and flushes it now and then.

    It holds back the first error and drops what follows: raised inside torch.save, it would be lost behind another.
    """

    def __init__(self, output: pa.NativeFile) -> None:
        self.error: Exception | None = None
        self._output = output
        self._written = 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._written

    def write(self, data: Any) -> int:
        # BufferedWriter calls again with the rest.
        piece = memoryview(data)[: FLUSH_BYTES - self._written % FLUSH_BYTES]
        self._written += len(piece)
        if not self.error:
            try:
                self._output.write(piece)
                if self._written % FLUSH_BYTES == 0:
                    self._output.flush()
            except Exception as error:
                self.error = error
        return len(piece)
