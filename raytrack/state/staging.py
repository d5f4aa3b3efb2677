"""Copies a state to host memory, into buffers that are used again once their save has let go of them.

DCP's own stagers keep one set of buffers, so a second save would overwrite one that is still being written.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import torch
from pyarrow.fs import FileSystem
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan
from torch.distributed.tensor import DTensor

from raytrack.state.layout import Parts
from raytrack.state.objects import identity, local
from raytrack.state.replicas import replicated
from raytrack.state.writing import Entry, Exchange, Shard, write
from raytrack.store.folder import Folder

# By shape, dtype, and whether they are pinned. Each has a storage of its own, as torch.save writes a whole storage.
Buffers = dict[Hashable, list[torch.Tensor]]


class Staged:
    """One rank's copy of a state."""

    def __init__(self, shard: Shard, give_back: Callable[[], None]) -> None:
        self._shard: Shard | None = shard
        self._give_back = give_back
        self._in_use = threading.Lock()

    def write(self, filesystem: FileSystem, path: str, rank: int, world: int, exchange: Exchange) -> dict[str, int]:
        """Store this rank's part of the checkpoint, and return the size of each file that it wrote.

        Every rank calls this, and it returns once the whole checkpoint is stored. ``exchange`` is an all-gather in
        rank order. If one rank fails, it raises its error and the others raise ``OtherRankError``, after the same
        number of exchanges. All of them may then call again.
        """
        with self._in_use:
            return write(self._shard, Folder(filesystem, path), rank, world, exchange)

    def release(self) -> None:
        """Give the buffers back for a later save. Waits for a ``write`` that is running."""
        with self._in_use:
            if self._shard is not None:
                self._shard = None
                self._give_back()


class Stager:
    """Keeps as many sets of buffers as there have been saves alive at once."""

    def __init__(self) -> None:
        self._free: list[Buffers] = []

    def stage(self, state: dict[str, Any]) -> Staged:
        """Copy the state. The caller may change any of it as soon as this returns."""
        parts = Parts(state)
        mine = replicated(parts.objects)
        identities = {name: identity(tensor) for name, tensor in parts.tensors.items()}
        tensors = {name: tensor for name, tensor in parts.tensors.items() if mine.get(identities[name], True)}
        # A DTensor is asked now where its shard lies, so that the save keeps no reference to the device's memory.
        plan = create_default_local_save_plan({**parts.values, **tensors}, is_coordinator=True)

        sources = {identities[name]: local(tensor) for name, tensor in tensors.items()}
        copies, buffers = _allocate(sources, self._free.pop() if self._free else {})
        _copy(sources, copies)

        entries = []
        for item in plan.items:
            name = item.index.fqn
            if name in tensors:
                coordinated = isinstance(tensors[name], DTensor) or identities[name] in mine
                entries.append(Entry(item, copies[identities[name]], coordinated))
            else:
                entries.append(Entry(item, parts.values[name], coordinated=False))
        left_to_others = parts.tensors.keys() - tensors.keys()
        return Staged(Shard(entries, parts.paths, left_to_others), lambda: self._free.append(buffers))


def _allocate(sources: dict[Hashable, torch.Tensor], old: Buffers) -> tuple[dict[Hashable, torch.Tensor], Buffers]:
    kinds = {key: (source.shape, source.dtype, source.is_cuda) for key, source in sources.items()}
    copies = {key: old[kind].pop() for key, kind in kinds.items() if old.get(kind)}
    # What no longer fits is freed before its replacement is made.
    old.clear()
    buffers: Buffers = defaultdict(list)
    for key, (shape, dtype, pinned) in kinds.items():
        if key not in copies:
            # A buffer made in inference mode could not be filled outside it.
            with torch.inference_mode(False):
                copies[key] = torch.empty(shape, dtype=dtype, device="cpu", pin_memory=pinned)
        buffers[kinds[key]].append(copies[key])
    return copies, buffers


def _copy(sources: dict[Hashable, torch.Tensor], copies: dict[Hashable, torch.Tensor]) -> None:
    for key, source in sources.items():
        copies[key].copy_(source, non_blocking=source.is_cuda)
    for device in {source.device for source in sources.values() if source.is_cuda}:
        torch.cuda.current_stream(device).synchronize()
