"""Copy a state to host memory, into buffers that are used again once their save has let go of them.

DCP's own stagers keep one set of buffers, so a second save would overwrite one that is still being written.
"""

import mmap
import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch
from pyarrow.fs import FileSystem
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan
from torch.distributed.tensor import DTensor

from raytrack.state.buffers import Buffers, Kind, allocate, kind_of
from raytrack.state.checks import Checks
from raytrack.state.finite import first_not_finite, weights_in
from raytrack.state.layout import Parts
from raytrack.state.objects import identity, is_tensor, local, parameters
from raytrack.state.replicas import replicated
from raytrack.state.values import walk_state
from raytrack.state.writing import Exchange, Shard, write
from raytrack.store.folder import Folder


class Staged:
    """One rank's copy of a state."""

    not_finite: str | None = None  # After a write: a weight that has diverged.

    def __init__(self, shard: Shard, give_back: Callable[[], None], weights: set[str]) -> None:
        self._weights = weights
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
            if self._shard is not None:
                self.not_finite = first_not_finite(self._shard.data, self._weights)
            return write(self._shard, Folder(filesystem, path), rank, world, exchange)

    def release(self) -> None:
        """Give the buffers back for a later save. Waits for a ``write`` that is running."""
        with self._in_use:
            if self._shard is not None:
                self._shard = None
                self._give_back()


class Stager:
    """Copies states to host memory. It keeps as many sets of buffers as there have been saves alive at once."""

    def __init__(self) -> None:
        self._free: list[Buffers] = []
        self._checks = Checks()
        self._allocating = threading.Lock()
        self._has_buffers = False

    def prepare(self, state: dict[str, Any]) -> None:
        """Allocate what the first save is likely to need. Another thread may call this while the loop trains."""
        with self._allocating:
            if self._has_buffers:
                return
            try:
                kinds = _expected(state)
            except RuntimeError:  # The loop changed a container meanwhile. The first save allocates instead.
                return
            copies, buffers = allocate(kinds, {})
            for key, buffer in copies.items():
                if kinds[key].device.type != "cuda" and buffer.numel():
                    # The system gives a page only once it is written to.
                    buffer.view(-1).view(torch.uint8).numpy()[:: mmap.PAGESIZE] = 0
            self._free.append(buffers)
            self._has_buffers = bool(kinds)

    def stage(self, state: dict[str, Any]) -> Staged:
        """Copy the state. The caller may change any of it as soon as this returns."""
        parts = Parts(state)
        self._checks.check(parts)
        is_mine = replicated(list(parts.objects.values()))
        tensors = {name: tensor for name, tensor in parts.tensors.items() if is_mine.get(parts.identities[name], True)}
        sources = {parts.identities[name]: local(tensor) for name, tensor in tensors.items()}
        with self._allocating:
            kinds = {key: kind_of(source) for key, source in sources.items()}
            old: Buffers = {}
            if self._free:
                old = self._free.pop()
            copies, buffers = allocate(kinds, old)
            self._has_buffers = True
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
            replicated={name for name, key in parts.identities.items() if key in is_mine},
            late=parts.notes(copies),
        )

        for device in {source.device for source in sources.values() if source.is_cuda}:
            torch.cuda.current_stream(device).synchronize()
        return Staged(shard, lambda: self._free.append(buffers), weights_in(parts))


def _expected(state: dict[str, Any]) -> dict[Hashable, Kind]:
    """Guess the buffers that a save will need. It calls no ``state_dict``, which may run hooks or talk to ranks."""
    parts = [part for _, part in walk_state(state)]
    is_mine = replicated(parts)
    tensors: dict[Hashable, torch.Tensor] = {
        identity(part): part for part in parts if is_tensor(part) and not part.is_meta
    }
    optimizers = [part for part in parts if isinstance(part, torch.optim.Optimizer)]
    for optimizer in optimizers:
        for parameter in filter(is_tensor, parameters(optimizer)):
            its_state = list(optimizer.state.get(parameter, {}).values())  # The loop may change it meanwhile.
            kept = [value for value in its_state if is_tensor(value)]
            if not kept and parameter.requires_grad and is_mine.get(identity(parameter), True):
                # It has taken no step yet.
                for moment in range(_moment_count(optimizer)):
                    tensors[identity(parameter), moment] = parameter
            for tensor in kept:
                tensors[identity(tensor)] = tensor
    return {key: kind_of(local(tensor)) for key, tensor in tensors.items() if is_mine.get(key, True)}


def _moment_count(optimizer: torch.optim.Optimizer) -> int:
    """Guess how many tensors of a parameter's shape this optimizer will keep for it."""
    if "betas" in optimizer.defaults:  # Adam and its kin.
        return 2
    if optimizer.defaults.get("momentum"):
        return 1
    return 0
