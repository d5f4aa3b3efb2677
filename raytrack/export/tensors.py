"""Weights that are read one at a time, and the safetensors files that they are written to and checked in."""

import ctypes
import hashlib
import json
import math
import mmap
import struct
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

import torch
from safetensors import safe_open

from raytrack.export.source import BLOCK_BYTES, Progress

FILE_BYTES = 20 * 10**9  # The Hub advises against larger files.
_MADV_PAGEOUT = 21
_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


@dataclass(frozen=True)
class Weight:
    """A tensor that is not in memory until ``load`` is called, and only for as long as the caller keeps it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    load: Callable[[], torch.Tensor]

    @classmethod
    def of(cls, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> "Weight":
        """Wrap a tensor that is mapped from a file."""
        dtype = dtype or tensor.dtype
        return cls(tuple(tensor.shape), dtype, partial(copied, tensor, dtype))

    @property
    def byte_count(self) -> int:
        return int(math.prod(self.shape) * self.dtype.itemsize)


Weights = dict[str, Weight]


def mapped(path: Path) -> Weights:
    """Open a safetensors file."""
    with safe_open(path, "pt") as file:
        names = file.keys()
        return {name: Weight.of(file.get_tensor(name)) for name in names}


def copied(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    copy = torch.empty(tensor.shape, dtype=dtype)
    pour(tensor, copy)
    return copy


def pour(source: torch.Tensor, target: torch.Tensor) -> None:
    """Copy a mapped tensor block by block, so that it and its copy are never both in memory."""
    source = torch.atleast_1d(source.detach())
    target = torch.atleast_1d(target)
    if not source.numel():
        return
    rows = max(1, BLOCK_BYTES // source[0].nbytes)
    for block, place in zip(source.split(rows), target.split(rows), strict=True):
        place.copy_(block)
        release(block)


def release(tensor: torch.Tensor) -> None:
    """Tell Linux to take back the pages of a mapped tensor. This is only a hint: the tensor keeps its values."""
    if sys.platform == "linux" and tensor.is_contiguous():
        offset = tensor.data_ptr() % mmap.PAGESIZE
        start = ctypes.c_void_p(tensor.data_ptr() - offset)
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(tensor.nbytes + offset), _MADV_PAGEOUT)


def digest_of(tensor: torch.Tensor) -> bytes:
    digest = hashlib.sha256(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
    for block in _blocks(tensor):
        digest.update(block.numpy())
    return digest.digest()


def write_checked(weights: Weights, folder: Path, progress: Progress, stem: str = "model") -> None:
    """Write the weights as transformers does, and then compare what safetensors reads back with what was read."""
    total = sum(weight.byte_count for weight in weights.values())
    files = _by_file(weights, stem)
    progress.step("Writing the weights", total)
    digests: dict[str, bytes] = {}
    for file_name, of_file in files.items():
        digests |= _write(of_file, folder / file_name, progress)
    if len(files) > 1:
        weight_map = {name: file_name for file_name, of_file in files.items() for name in of_file}
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2))

    progress.step("Checking the weights", total)
    for file_name, of_file in files.items():
        written = mapped(folder / file_name)
        for name, weight in of_file.items():
            if name not in written or digest_of(written[name].load()) != digests[name]:
                raise OSError(f"the exported {name} differs from the checkpoint's. Check the disk, and export again.")
            progress.advance(weight.byte_count)


def _by_file(weights: Weights, stem: str) -> dict[str, Weights]:
    groups: list[Weights] = [{}]
    filled = 0
    for name, weight in weights.items():
        if filled and filled + weight.byte_count > FILE_BYTES:
            groups.append({})
            filled = 0
        groups[-1][name] = weight
        filled += weight.byte_count
    if len(groups) == 1:
        return {f"{stem}.safetensors": groups[0]}
    count = len(groups)
    return {f"{stem}-{number:05d}-of-{count:05d}.safetensors": group for number, group in enumerate(groups, start=1)}


def _write(weights: Weights, path: Path, progress: Progress) -> dict[str, bytes]:
    """Write one file, and return each tensor's digest. The library's own writer needs all tensors in memory at once."""
    # Wider types come first, as in the library's files, so that each tensor is aligned.
    weights = dict(sorted(weights.items(), key=lambda item: -item[1].dtype.itemsize))
    digests = {}
    with open(path, "wb") as file:
        file.write(_header(weights))
        for name, weight in weights.items():
            digests[name] = _append(weight.load(), file, progress)
    return digests


def _append(tensor: torch.Tensor, file: IO[bytes], progress: Progress) -> bytes:
    for block in _blocks(tensor):
        file.write(block.numpy())
        progress.advance(len(block))
    return digest_of(tensor)


def _header(weights: Weights) -> bytes:
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, weight in weights.items():
        if weight.dtype not in _DTYPES:
            raise ValueError(f"{name} is of type {weight.dtype}, which safetensors cannot hold")
        end = start + weight.byte_count
        entries[name] = {"dtype": _DTYPES[weight.dtype], "shape": weight.shape, "data_offsets": [start, end]}
        start = end
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def _blocks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    if tensor.numel():
        yield from tensor.detach().reshape(-1).view(torch.uint8).split(BLOCK_BYTES)
