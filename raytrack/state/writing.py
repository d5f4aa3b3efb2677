"""Write the ranks' staged shards as one DCP checkpoint.

``dcp.save`` needs a process group, which a background thread must not share with training. So this takes DCP's planner
and writer through the same three steps, with an exchange after each: plan, write the data, write ``.metadata``.

DCP assumes that whatever is not sharded is equal on every rank, and keeps one rank's. A random generator or a position
in the data is not. So the ranks compare digests, and what differs from rank 0's is stored under that rank's name.
"""

import hashlib
import io
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch.distributed.checkpoint import DefaultSavePlanner, Metadata, SavePlan, TensorStorageMetadata, WriteItem
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from raytrack.state.layout import Path, name_of, path_on_rank
from raytrack.state.streams import METADATA, Writer
from raytrack.store.folder import Folder

T = TypeVar("T")
Exchange = Callable[[Any], list[Any]]


class OtherRankError(RuntimeError):
    """A save failed on another rank, which raises the error itself."""


@dataclass
class Shard:
    """What one rank has staged, by name."""

    data: dict[str, torch.Tensor | bytes]
    paths: dict[str, Path]
    sharded: dict[str, WriteItem]  # Where this rank's part of each DTensor lies.
    replicated: set[str]  # DDP's tensors, of which each rank has staged a share.
    late: Callable[[], dict[str, bytes]]  # More data, which the writer's thread works out.

    def item(self, name: str) -> WriteItem:
        if name in self.sharded:
            return self.sharded[name]
        data = self.data[name]
        if isinstance(data, bytes):
            return WriteItem(MetadataIndex(name), WriteItemType.BYTE_IO)
        # DCP's planner would ask CUDA whether the buffer is pinned, and record that in the checkpoint.
        whole = ChunkStorageMetadata(torch.Size([0] * data.ndim), data.shape)
        described = TensorWriteData(whole, TensorProperties(data.dtype), data.shape)
        return WriteItem(MetadataIndex(name, whole.offsets), WriteItemType.TENSOR, tensor_data=described)


@dataclass
class Offer:
    """What a rank tells the others about its shard."""

    items: list[WriteItem]
    digests: dict[str, bytes]
    paths: dict[str, Path]


def write(shard: Shard | None, folder: Folder, rank: int, world: int, exchange: Exchange) -> dict[str, int]:
    """See ``Staged.write``. A shard that was released is None: that too must reach the other ranks as a failure."""
    save = _Save(folder, rank, world)
    offers = _together(exchange, lambda: save.offer(shard))
    results = _together(exchange, lambda: save.write_data(offers))
    _together(exchange, lambda: save.finish(results))
    return save.writer.sizes


def _together(exchange: Exchange, step: Callable[[], T]) -> list[T]:
    """Take a step, and return every rank's result. A rank that fails still joins the exchange, so that none hangs."""
    try:
        result = step()
    except BaseException as error:
        exchange((None, f"{type(error).__name__}: {error}"))
        raise
    outcomes = exchange((result, None))
    failures = [f"rank {rank}: {failure}" for rank, (_, failure) in enumerate(outcomes) if failure]
    if failures:
        raise OtherRankError(f"the save failed on {'; '.join(failures)}")
    return [result for result, _ in outcomes]


class _Save:
    """One rank's three steps of one try."""

    shard: Shard
    metadata: Metadata

    def __init__(self, folder: Folder, rank: int, world: int) -> None:
        self.folder = folder
        self.rank = rank
        self.world = world
        self.writer = Writer(folder)

    def offer(self, shard: Shard | None) -> Offer:
        if shard is None:
            raise RuntimeError("this staged state was released, and can no longer be written")
        self.shard = shard
        shard.data.update(shard.late())
        # An earlier try's .metadata would vouch for files that are about to be rewritten.
        if self.rank == 0 and self.folder.has(METADATA):
            self.folder.delete_file(METADATA)
        digests = {}
        if self.world > 1:
            may_differ = shard.data.keys() - shard.sharded.keys() - shard.replicated
            digests = {name: _digest(shard.data[name]) for name in may_differ}
        return Offer([shard.item(name) for name in shard.data], digests, shard.paths)

    def write_data(self, offers: list[Offer]) -> list[WriteResult]:
        items, paths = _name_items(offers)
        planner = _Planner(items[self.rank], self.shard)
        # Every rank works out the same global plan, which spares an exchange.
        plans, metadata = planner.create_global_plan([SavePlan(of_rank) for of_rank in items])
        _require_whole(metadata, self.shard.replicated)
        self.metadata = replace(metadata, planner_data=paths)

        self.writer.set_up_storage_writer(self.rank == 0)
        self.folder.create()
        plan = self.writer.prepare_global_plan(plans)[self.rank]
        # Tied tensors share a buffer. It is written once, and each of their names points at those bytes.
        unique = {id(planner.data(item)): item for item in plan.items}
        written = self.writer.write_data(replace(plan, items=list(unique.values())), planner).wait()
        results = {result.index: result for result in written}
        every_result = []
        for item in plan.items:
            written_item = unique[id(planner.data(item))]
            every_result.append(replace(results[written_item.index], index=item.index))
        return every_result

    def finish(self, results: list[list[WriteResult]]) -> None:
        if self.rank == 0:
            self.writer.finish(self.metadata, results)


class _Planner(DefaultSavePlanner):
    def __init__(self, items: list[WriteItem], shard: Shard) -> None:
        super().__init__(flatten_state_dict=False)
        self._data = {item.index.fqn: data for item, data in zip(items, shard.data.values(), strict=True)}

    def data(self, item: WriteItem) -> torch.Tensor | bytes:
        return self._data[item.index.fqn]

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor | io.BytesIO:
        data = self.data(write_item)
        if isinstance(data, bytes):
            return io.BytesIO(data)
        return data


def _name_items(offers: list[Offer]) -> tuple[list[list[WriteItem]], dict[str, Path]]:
    """Return each rank's items under the names that they are stored by, and the keys that lead to each name."""
    items: list[list[WriteItem]] = [[] for _ in offers]
    paths = {}
    for rank, offer in enumerate(offers):
        for item in offer.items:
            name = item.index.fqn
            differs = name in offer.digests and offer.digests[name] != offers[0].digests.get(name)
            if differs:
                path = path_on_rank(name, rank)
                item = replace(item, index=replace(item.index, fqn=name_of(path)))
            else:
                path = offer.paths[name]
            paths[name_of(path)] = path
            items[rank].append(item)
    return items, paths


def _require_whole(metadata: Metadata, replicated: set[str]) -> None:
    stored = metadata.state_dict_metadata
    # DCP checks that the shards cover a tensor only when there are several ranks.
    partial = {name for name, entry in stored.items() if _lacks_shards(entry)}
    missing = partial | (replicated - stored.keys())
    if missing:
        raise ValueError(f"the ranks that save do not hold all of {min(missing)!r}; every rank must save its state")


def _lacks_shards(entry: object) -> bool:
    if not isinstance(entry, TensorStorageMetadata):
        return False
    return sum(chunk.sizes.numel() for chunk in entry.chunks) < entry.size.numel()


def _digest(data: torch.Tensor | bytes) -> bytes:
    if isinstance(data, bytes):
        return hashlib.sha256(data).digest()
    digest = hashlib.sha256(f"{data.dtype}{data.shape}".encode())
    if data.numel():
        digest.update(data.view(-1).view(torch.uint8).numpy())
    return digest.digest()
