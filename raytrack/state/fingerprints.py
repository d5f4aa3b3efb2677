"""Check a load against a fingerprint: a few values of each trained parameter and of each optimizer's state.

``layout.py`` takes one at a save and ``loading.py`` compares it. The trainers' ``fit`` does both for their checkpoints.

The values lie at places that follow from a tensor's whole shape, so a fingerprint holds for any number of shards. It is
made of plain types: ``{owner: {name: (shape, dtype of the parameter, float32 values as bytes)}}``. A value that a rank
does not hold is NaN.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from raytrack.state.objects import is_tensor, local, memory, parameters, plain_name

SAMPLES = 32
Sample = tuple[tuple[int, ...], str, bytes]
Fingerprint = dict[str, dict[str, Sample]]
_offsets_by_mesh: WeakKeyDictionary[Any, dict[Any, tuple[int, ...]]] = WeakKeyDictionary()


class Entry(NamedTuple):
    """A tensor to take values from."""

    owner: str  # The name of its module or optimizer.
    name: str
    tensor: torch.Tensor
    parameter_dtype: torch.dtype


@dataclass
class _Drawn:
    """The values that this rank holds of one tensor's sample."""

    values: torch.Tensor
    held: np.ndarray | None  # Which of the whole sample's they are. ``None`` means all.


class Shards:
    """Tensors by name that only this rank holds, and that no module or optimizer shows, such as DeepSpeed's."""

    def __init__(self, tensors: dict[str, torch.Tensor]) -> None:
        self.tensors = tensors


class ResumeError(RuntimeError):
    """What was loaded is not what was saved."""


def tensors_of(owner: Any, trained_only: bool = False) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    """Yield the name of each tensor of a module or an optimizer, the tensor, and the parameter that it is for."""
    if isinstance(owner, Shards):
        for name, tensor in owner.tensors.items():
            yield name, tensor, tensor
        return
    if isinstance(owner, torch.nn.Module):
        for name, parameter in owner.named_parameters(remove_duplicate=trained_only):
            if parameter.requires_grad or not trained_only:
                yield plain_name(name), parameter, parameter
        return
    for index, parameter in enumerate(parameters(owner)):
        for key, value in owner.state.get(parameter, {}).items():
            if isinstance(value, torch.Tensor):
                yield f"state.{index}.{key}", value, parameter


def entries(owners: Mapping[str, Any], trained_only: bool = True) -> list[Entry]:
    """List the tensors of these modules and optimizers."""
    tensors = []
    for owner_name, owner in owners.items():
        for name, tensor, parameter in tensors_of(owner, trained_only):
            tensors.append(Entry(owner_name, name, tensor, parameter.dtype))
    return tensors


def take(owners: Mapping[str, Any], trained_only: bool = True) -> Fingerprint:
    """Take this rank's part of a fingerprint. It talks to no other rank, and waits for each device once."""
    return add({name: {} for name in owners}, entries(owners, trained_only))


def add(fingerprint: Fingerprint, tensors: list[Entry]) -> Fingerprint:
    """Add a sample of each tensor to the fingerprint, and return it."""
    batches = defaultdict(list)
    with torch.no_grad():
        for entry in tensors:
            if not is_tensor(entry.tensor) or entry.tensor.is_meta:
                continue
            drawn = _draw(entry.tensor)
            if drawn is not None:
                batches[drawn.values.device, drawn.values.dtype].append((entry, drawn))
        for batch in batches.values():
            _add_batch(fingerprint, batch)
    return fingerprint


def _add_batch(fingerprint: Fingerprint, batch: list[tuple[Entry, _Drawn]]) -> None:
    """Add the samples of one device and type, which come to the host in one copy."""
    joined = torch.cat([drawn.values for _, drawn in batch])
    if joined.is_complex():
        joined = joined.real
    on_host = joined.cpu().float().numpy()
    start = 0
    for entry, drawn in batch:
        end = start + drawn.values.numel()
        values = on_host[start:end]
        if drawn.held is not None:
            values = np.full(len(drawn.held), np.nan, np.float32)
            values[drawn.held] = on_host[start:end]
        fingerprint[entry.owner][entry.name] = tuple(entry.tensor.shape), str(entry.parameter_dtype), values.tobytes()
        start = end


@cache
def _stride(size: int) -> int:
    """Return the distance between samples. It shares no factor with the size, so it visits all columns of a matrix."""
    stride = max(size // SAMPLES, 1)
    while math.gcd(stride, size) > 1:
        stride += 1
    return stride


def _draw(tensor: torch.Tensor) -> _Drawn | None:
    """Pick out the sample's values that this rank holds, without copying them to the host."""
    size = tensor.numel()
    if not size:
        return None
    stride = _stride(size)
    if type(tensor) is not DTensor and tensor.is_contiguous():
        count = (size - 1) // stride + 1
        return _Drawn(tensor.as_strided((count,), (stride,)), None)
    shape = tuple(tensor.shape) or (1,)
    part = local(tensor)
    offsets = (0,) * len(shape)
    if type(tensor) is DTensor:
        if not part.numel() or any(placement.is_partial() for placement in tensor.placements):
            return None
        offsets = _offsets(tensor)
    part_shape = tuple(part.shape) or (1,)
    places, held = _places(shape, offsets, part_shape)
    if part.is_contiguous() and part_shape[1:] == shape[1:]:  # Whole rows, as FSDP2 cuts them. A view will do.
        first = -offsets[0] * math.prod(shape[1:]) % stride
        return _Drawn(part.view(-1)[first::stride], held)
    return _Drawn(torch.atleast_1d(part)[tuple(torch.from_numpy(places))], held)


def _offsets(tensor: DTensor) -> tuple[int, ...]:
    """Return where this rank's part begins. Asking is slow, and a model has only a few layouts."""
    known = _offsets_by_mesh.setdefault(tensor.device_mesh, {})
    layout = (tensor.shape, tensor.placements)
    if layout not in known:
        known[layout] = tuple(tensor.__create_chunk_list__()[0].offsets) or (0,)
    return known[layout]


@cache
def _places(
    shape: tuple[int, ...], offsets: tuple[int, ...], part_shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the places of a sample's values in one part, with a row for each dimension, and which values those are."""
    size = math.prod(shape)
    places = np.array(np.unravel_index(np.arange(0, size, _stride(size)), shape)) - np.array(offsets)[:, None]
    is_inside = (places >= 0) & (places < np.array(part_shape)[:, None])
    held = np.asarray(is_inside.all(0))
    return places[:, held], held


def differences(owners: Mapping[str, Any], of_this_rank: Fingerprint, of_all_ranks: list[Fingerprint]) -> list[str]:
    """Name the tensors that are not as they were saved.

    Values that this rank's saved fingerprint lacks are looked for in the others', as shards may have moved.
    """
    different = []
    for owner, samples in take(owners, trained_only=False).items():
        saved = [fingerprint.get(owner, {}) for fingerprint in (of_this_rank, *of_all_ranks)]
        if not isinstance(owners[owner], torch.nn.Module):
            present = {name for name, _, _ in tensors_of(owners[owner])}
            different += [f"{owner}.{name}" for name in saved[0] if name not in present]
        for name, sample in samples.items():
            if not _agrees(sample, [of_rank[name] for of_rank in saved if name in of_rank]):
                different.append(f"{owner}.{name}")
    return different


def _agrees(sample: Sample, saved: list[Sample]) -> bool:
    """Say whether a sample equals the saved ones of its shape, wherever both have a value."""
    shape, dtype, data = sample
    saved = [(its_shape, its_dtype, its_data) for its_shape, its_dtype, its_data in saved if its_shape == shape]
    if not saved:
        return True
    _, saved_dtype, saved_data = saved[0]
    actual = np.frombuffer(data, np.float32)
    expected = np.frombuffer(saved_data, np.float32)
    for _, _, other_data in saved[1:]:
        expected = np.where(np.isnan(expected), np.frombuffer(other_data, np.float32), expected)
    known = ~(np.isnan(actual) | np.isnan(expected))
    if dtype == saved_dtype:
        return bool((actual == expected)[known].all())
    # The run goes on in another precision.
    return bool(np.allclose(actual[known], expected[known], rtol=2**-7, atol=1e-7))


def left_out(module: torch.nn.Module, saved: Iterable[Any]) -> list[str]:
    """Name the trained parameters that are not among the saved tensors.

    A saved tensor may be a copy of a parameter, under any name. So one that would fit in a copy counts as saved.
    """
    tensors = [tensor for tensor in saved if is_tensor(tensor)]
    saved_places = set(map(memory, tensors))
    module_places = set(map(memory, [*module.parameters(), *module.buffers()]))
    largest_copy = max([tensor.numel() for tensor in tensors if memory(tensor) not in module_places], default=0)
    names = []
    for name, parameter in module.named_parameters():
        if not (is_tensor(parameter) and parameter.requires_grad):
            continue
        place = memory(parameter)
        if place and place not in saved_places and parameter.numel() > largest_copy:
            names.append(name)
    return names


def listed(names: list[str]) -> str:
    """Write the first five names for a message, and count the rest."""
    text = ", ".join(map(repr, names[:5]))
    if len(names) > 5:
        text += f" and {len(names) - 5} more"
    return text


def require_same(different: list[str], checkpoint: str) -> None:
    if different:
        raise ResumeError(
            f"the resume did not restore {listed(different)}: they are not what was saved in {checkpoint}. The "
            "checkpoint is kept. Look for a state_dict or a load_state_dict that leaves them out, or for code that "
            "changes them after the load."
        )
