"""Join the shards of FSDP, ZeRO and verl, and find the weights in a state that ``session.report`` saved."""

import io
import logging
import pickle
import re
from collections import defaultdict
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from typing import Any

import torch
from torch.distributed.checkpoint import DefaultLoadPlanner, TensorStorageMetadata
from torch.distributed.tensor import DTensor

from raytrack.export import pickles
from raytrack.export.source import BLOCK_BYTES, Source
from raytrack.export.tensors import Weight, Weights, pour, release
from raytrack.state.layout import RESERVED
from raytrack.state.streams import Reader
from raytrack.store.folder import Folder

_USUAL_NAMES = ("model", "state_dict", "policy", "actor")  # Of the model, in a state that has several.


class _Distributed:
    """A folder of ``torch.distributed.checkpoint``. A tensor is read where it lies, so no optimizer is fetched."""

    def __init__(self, folder: Folder) -> None:
        self._reader = Reader(folder)
        self._metadata = self._reader.read_metadata()
        self._reader.set_up_storage_reader(self._metadata, is_coordinator=True)

    def path_of(self, name: str) -> tuple[str, ...]:
        """Return the keys that lead to an entry."""
        paths = self._metadata.planner_data or {}
        return tuple(map(str, paths.get(name, [name])))

    def names(self) -> list[str]:
        return list(self._metadata.state_dict_metadata)

    def weights(self) -> Weights:
        weights = {}
        for name, entry in self._metadata.state_dict_metadata.items():
            if isinstance(entry, TensorStorageMetadata):
                weights[name] = Weight(tuple(entry.size), entry.properties.dtype, partial(self._load, name))
        return weights

    def _load(self, name: str) -> torch.Tensor:
        entry = self._metadata.state_dict_metadata[name]
        tensor = torch.empty(entry.size, dtype=entry.properties.dtype)
        planner = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner({name: tensor}, self._metadata)
        self._reader.read_data(planner.create_local_plan(), planner).wait()
        return tensor


def of_fsdp(source: Source) -> Weights:
    """Open the model that accelerate saved under ``SHARDED_STATE_DICT``."""
    weights = _Distributed(source.folder / "pytorch_model_fsdp_0").weights()
    return {name.removeprefix("model."): weight for name, weight in weights.items()}


def of_state(source: Source) -> dict[str, Weights]:
    """Find each set of weights in a state, by its key there. The main one is called ``model``."""
    stored = _Distributed(source.folder)
    left_out: set[tuple[str, ...]] = {(RESERVED,)}
    for path in map(stored.path_of, stored.names()):
        if "param_groups" in path:
            optimizer = path[: path.index("param_groups")]
            left_out.add(optimizer or ("state",))

    owners: dict[str, Weights] = defaultdict(dict)
    for name, weight in stored.weights().items():
        path = stored.path_of(name)
        if not any(path[: len(prefix)] == prefix for prefix in left_out):
            owners[".".join(path[:-1])][path[-1]] = weight
    # A random generator's state is a tensor too, but of bytes.
    sets = {owner: weights for owner, weights in owners.items() if any(map(_is_float, weights.values()))}
    if not sets:
        return {}
    usual = [owner for owner in _USUAL_NAMES if owner in sets]
    largest = max(sets, key=lambda owner: sum(weight.byte_count for weight in sets[owner].values()))
    main = [*usual, largest][0]
    return {"model": sets.pop(main)} | {owner or "state": weights for owner, weights in sets.items()}


def _is_float(weight: Weight) -> bool:
    return bool(weight.dtype.is_floating_point or weight.dtype.is_complex)


def of_zero(source: Source, names: list[str], dtype: torch.dtype | None) -> Weights:
    """Open DeepSpeed's checkpoint. Only stage 3 keeps the weights in the optimizer's files, and as float32."""
    whole = [name for name in names if name.endswith("/mp_rank_00_model_states.pt")]
    if whole:
        return pickles.weights_in(source.on_disk(whole) / whole[0], "module")
    try:
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
    except ModuleNotFoundError:
        raise ValueError(
            "this checkpoint's weights are in ZeRO-3's shards, which DeepSpeed joins. Run `pip install deepspeed`, "
            "which needs no GPU."
        ) from None
    folder = source.on_disk(names)
    tag = names[0].partition("/")[0]
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        state = get_fp32_state_dict_from_zero_checkpoint(str(folder), tag, lazy_mode=True)

    weights = {}
    for name, value in state.items():
        its_dtype = value.dtype
        if dtype is not None and its_dtype.is_floating_point:
            its_dtype = dtype
        if isinstance(value, torch.Tensor):
            weights[name] = Weight.of(value, its_dtype)
        else:
            weights[name] = Weight(tuple(value.shape), its_dtype, partial(_gathered, value, its_dtype))
    return weights


def _gathered(lazy: Any, dtype: torch.dtype) -> torch.Tensor:
    """Join one of DeepSpeed's ``GatheredTensor``s block by block. At once, it would be in memory twice as float32."""
    joined = torch.empty(lazy.shape, dtype=dtype)
    if not joined.numel():
        return joined
    for groups, of_rank in zip(lazy.flat_groups, joined.view(-1).split(lazy.partitioned_numel), strict=False):
        offset = lazy.offset
        for place in of_rank.split(BLOCK_BYTES // 4):
            block = type(lazy)([groups], lazy.flat_groups_offset, offset, len(place), place.shape)
            place.copy_(block.contiguous().detach())
            offset += len(place)
            for group in groups:
                release(group)
    return joined


def of_verl(source: Source, names: list[str]) -> Weights:
    """Join the ranks' ``DTensor``s as verl's merger does. That would hold all shards at once, as bfloat16."""
    folder = source.on_disk(names)
    logging.getLogger("torch.distributed.device_mesh").setLevel(logging.ERROR)  # It misses the ranks' process group.
    by_rank = sorted(names, key=lambda name: int(re.findall(r"\d+", name)[-1]))
    try:
        ranks = [torch.load(folder / name, map_location="cpu", mmap=True, weights_only=True) for name in by_rank]
    except (RuntimeError, pickle.UnpicklingError):
        raise ValueError("verl's shards cannot be read as tensors. Try `python -m verl.model_merger merge`.") from None

    weights = {}
    for name, first in ranks[0].items():
        if isinstance(first, DTensor):
            weights[name] = _sharded(name, [state[name] for state in ranks])
        elif isinstance(first, torch.Tensor):
            weights[name] = Weight.of(first)
    return weights


def _sharded(name: str, shards: list[DTensor]) -> Weight:
    first = shards[0]
    *outer, placement = first.placements
    if placement.is_partial() or not all(other.is_replicate() for other in outer):
        raise ValueError(f"{name} is split in more than one way, which neither raytrack nor verl's merger can join")
    if placement.is_replicate():
        return Weight.of(first.to_local())
    parts = [shard.to_local() for shard in shards[: first.device_mesh.shape[-1]]]
    lengths = [part.shape[placement.dim] for part in parts]
    if sum(lengths) != first.shape[placement.dim]:
        raise ValueError(f"the ranks' files do not hold all of {name}")

    def join() -> torch.Tensor:
        joined = torch.empty(first.shape, dtype=first.dtype)
        for part, place in zip(parts, joined.split(lengths, placement.dim), strict=True):
            pour(part, place)
        return joined

    return Weight(tuple(first.shape), first.dtype, join)
