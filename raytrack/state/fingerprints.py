"""A few values of each trained parameter and of each optimizer's state, by which a load is checked.

The values lie at places that follow from a tensor's whole shape, so a fingerprint holds for any number of shards. It is
made of plain types: ``{owner: {name: (shape, dtype of the parameter, float32 values as bytes)}}``. A value that a rank
does not hold is NaN.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from raytrack.state.objects import is_tensor, local, memory, parameters, plain_name

SAMPLES = 32
Sample = tuple[tuple[int, ...], str, bytes]
Fingerprint = dict[str, dict[str, Sample]]
Entry = tuple[str, str, torch.Tensor, torch.dtype]


class ResumeError(RuntimeError):
    """What was loaded is not what was saved."""


def tensors_of(owner: Any, trained_only: bool = False) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    """The name of each tensor of a module or an optimizer, the tensor, and the parameter that it is for."""
    if isinstance(owner, torch.nn.Module):
        for name, parameter in owner.named_parameters(remove_duplicate=trained_only):
            if parameter.requires_grad or not trained_only:
                yield plain_name(name), parameter, parameter
        return
    for at, parameter in enumerate(parameters(owner)):
        for key, value in owner.state.get(parameter, {}).items():
            if isinstance(value, torch.Tensor):
                yield f"state.{at}.{key}", value, parameter


def entries(owners: Mapping[str, Any], trained_only: bool = True) -> list[Entry]:
    return [
        (owner, name, tensor, parameter.dtype)
        for owner, one in owners.items()
        for name, tensor, parameter in tensors_of(one, trained_only)
    ]


def take(owners: Mapping[str, Any], trained_only: bool = True) -> Fingerprint:
    """This rank's part. It talks to no other rank, and waits for each device once."""
    return add({name: {} for name in owners}, entries(owners, trained_only))


def add(fingerprint: Fingerprint, tensors: list[Entry]) -> Fingerprint:
    batches = defaultdict(list)
    with torch.no_grad():
        for owner, name, tensor, kind in tensors:
            if is_tensor(tensor) and not tensor.is_meta and (drawn := _draw(tensor)):
                entry = (fingerprint[owner], name, tuple(tensor.shape), str(kind), *drawn)
                batches[drawn[0].device, drawn[0].dtype].append(entry)
        for batch in batches.values():
            joined = torch.cat([entry[4] for entry in batch])
            values, at = (joined.real if joined.is_complex() else joined).cpu().float().numpy(), 0
            for samples, name, shape, dtype, part, held in batch:
                own, at = values[at : at + part.numel()], at + part.numel()
                if held is not None:
                    own, known = np.full(len(held), np.nan, np.float32), own
                    own[held] = known
                samples[name] = shape, dtype, own.tobytes()
    return fingerprint


@cache
def _stride(size: int) -> int:
    """One that shares no factor with the size visits all of a matrix's columns, and not only its first."""
    stride = max(size // SAMPLES, 1)
    while math.gcd(stride, size) > 1:
        stride += 1
    return stride


def _draw(tensor: torch.Tensor) -> tuple[torch.Tensor, np.ndarray | None] | None:
    """The values that this rank holds and, for a shard, which of the whole tensor's they are."""
    if not (size := tensor.numel()):
        return None
    stride = _stride(size)
    if type(tensor) is not DTensor and tensor.is_contiguous():
        return tensor.as_strided(((size - 1) // stride + 1,), (stride,)), None
    shape = tuple(tensor.shape) or (1,)
    places, part = np.array(np.unravel_index(np.arange(0, size, stride), shape)), local(tensor)
    if type(tensor) is DTensor:
        if not part.numel() or any(placement.is_partial() for placement in tensor.placements):
            return None
        places -= np.array(tuple(tensor.__create_chunk_list__()[0].offsets) or (0,))[:, None]
    part = torch.atleast_1d(part)
    held = np.asarray(((places >= 0) & (places < np.array(part.shape)[:, None])).all(0))
    return part[tuple(torch.from_numpy(places[:, held]))], held


def differences(owners: Mapping[str, Any], own: Fingerprint, everyone: list[Fingerprint]) -> list[str]:
    """The tensors that are not as they were saved. What ``own`` lacks of a shard is looked for on the other ranks."""
    found = []
    for owner, now in take(owners, trained_only=False).items():
        saved = [each.get(owner, {}) for each in (own, *everyone)]
        if not isinstance(owners[owner], torch.nn.Module):
            present = {name for name, _, _ in tensors_of(owners[owner])}
            found += [f"{owner}.{name}" for name in saved[0] if name not in present]
        for name, sample in now.items():
            if not _agrees(sample, [each[name] for each in saved if name in each and each[name][0] == sample[0]]):
                found.append(f"{owner}.{name}")
    return found


def _agrees(now: Sample, saved: list[Sample]) -> bool:
    if not saved:
        return True
    actual, expected = (np.frombuffer(each[2], np.float32) for each in (now, saved[0]))
    for each in saved[1:]:
        expected = np.where(np.isnan(expected), np.frombuffer(each[2], np.float32), expected)
    known = ~(np.isnan(actual) | np.isnan(expected))
    if now[1] == saved[0][1]:
        return bool((actual == expected)[known].all())
    # The run goes on in another precision.
    return bool(np.allclose(actual[known], expected[known], rtol=2**-7, atol=1e-7))


def left_out(module: torch.nn.Module, saved: Iterable[Any]) -> list[str]:
    """The trained parameters that are not among these tensors, which may also be copies under any names."""
    tensors = [one for one in saved if is_tensor(one)]
    places, own = set(map(memory, tensors)), set(map(memory, [*module.parameters(), *module.buffers()]))
    copied = max([one.numel() for one in tensors if memory(one) not in own], default=0)
    trained = {name: one for name, one in module.named_parameters() if is_tensor(one) and one.requires_grad}
    return [name for name, one in trained.items() if memory(one) and memory(one) not in places and one.numel() > copied]


def listed(names: list[str]) -> str:
    return ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def require_same(different: list[str], checkpoint: str) -> None:
    if different:
        raise ResumeError(
            f"the resume did not restore {listed(different)}: they are not what was saved in {checkpoint}. The "
            "checkpoint is kept. Look for a state_dict or a load_state_dict that leaves them out, or for code that "
            "changes them after the load."
        )
