"""Host memory for a state's copy, which a ``Stager`` uses again from one save to the next."""

import mmap
import weakref
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import torch

from raytrack._log import Once
from raytrack._threads import in_background

# Memory is pinned in whole pages. Below this size that would waste over a sixteenth, and gain little.
LEAST_PINNED = 16 * mmap.PAGESIZE
_PORTABLE = 1  # Pinned for every GPU.
_SUCCESS = 0
_once = Once()


class Kind(NamedTuple):
    """What a buffer is made for. Any buffer of a kind serves any tensor of that kind."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device  # Of the tensor that it is for.


# Each has a storage of its own, as torch.save writes a whole storage.
Buffers = dict[Kind, list[torch.Tensor]]


def kind_of(source: torch.Tensor) -> Kind:
    return Kind(source.shape, source.dtype, source.device)


def allocate(kinds: dict[Hashable, Kind], old: Buffers) -> tuple[dict[Hashable, torch.Tensor], Buffers]:
    """Find a buffer for each tensor, from ``old`` where one fits. Return them by tensor, and by kind for next time."""
    copies = {}
    for key, kind in kinds.items():
        if old.get(kind):
            copies[key] = old[kind].pop()
    # What no longer fits is freed before its replacement is made.
    old.clear()
    buffers: Buffers = defaultdict(list)
    for key, kind in kinds.items():
        if key not in copies:
            # A buffer made in inference mode could not be filled outside it.
            with torch.inference_mode(False):
                copies[key] = _empty(kind)
        buffers[kind].append(copies[key])
    return copies, buffers


def _empty(kind: Kind) -> torch.Tensor:
    size = kind.shape.numel() * kind.dtype.itemsize
    if kind.device.type != "cuda" or size < LEAST_PINNED:
        return torch.empty(kind.shape, dtype=kind.dtype, device="cpu")
    # torch's pin_memory rounds each size up to a power of two, which nearly doubles some models.
    pages = mmap.mmap(-1, size)
    buffer = torch.frombuffer(pages, dtype=kind.dtype).view(kind.shape)
    if _pin(buffer.data_ptr(), size, kind.device):
        weakref.finalize(buffer, _unpin, buffer.data_ptr(), kind.device, pages).atexit = False
    return buffer


def _pin(address: int, size: int, device: torch.device) -> bool:
    """Pin memory, and return whether the driver allowed it. A copy to memory that is not pinned is only slower.

    CUDA keeps a thread's last error until it is read, and torch would blame that thread's next kernel for it. torch
    has no call that reads it, so the call is made on a thread that ends with it.
    """

    def register() -> int:
        with torch.cuda.device(device):  # A new thread would otherwise open a context on GPU 0.
            return int(torch.cuda.cudart().cudaHostRegister(address, size, _PORTABLE))

    if in_background(register).result() == _SUCCESS:
        return True
    _once.warn("refused", "CUDA refused to pin host memory, so each save copies its tensors more slowly.")
    return False


def _unpin(address: int, device: torch.device, pages: mmap.mmap) -> None:
    """Unpin a buffer that has been freed. ``pages`` is passed only to keep them mapped until now."""
    with torch.cuda.device(device):
        torch.cuda.cudart().cudaHostUnregister(address)
