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
from raytrack.state.objects import local
from raytrack.state.replicas import replicated
from raytrack.state.writing import Exchange, Shard, write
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
        tensors = {name: tensor for name, tensor in parts.tensors.items() if mine.get(parts.identities[name], True)}
        sources = {parts.identities[name]: local(tensor) for name, tensor in tensors.items()}
        copies, buffers = _allocate(sources, self._free.pop() if self._free else {})
        for key, source in sources.items():
            copies[key].copy_(source, non_blocking=source.is_cuda)

        # DTensors are asked now where their shards lie, as the writer must not keep the GPU's tensors alive.
        sharded = {name: tensor for name, tensor in tensors.items() if type(tensor) is DTensor}
        items = {item.index.fqn: item for item in create_default_local_save_plan(sharded, is_coordinator=True).items}
        # A rank that is outside a DTensor's mesh has no shard of it.
        held = [name for name in tensors if name in items or name not in sharded]
        shard = Shard(
            data={**parts.values, **{name: copies[parts.identities[name]] for name in held}},
            paths=parts.paths,
            sharded=items,
            replicated={name for name, key in parts.identities.items() if key in mine},
        )

        for device in {source.device for source in sources.values() if source.is_cuda}:
            torch.cuda.current_stream(device).synchronize()
        return Staged(shard, lambda: self._free.append(buffers))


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
