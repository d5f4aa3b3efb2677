"""Divide among the ranks the tensors that DDP keeps equal on all of them, so that each stages only its share."""

from collections.abc import Hashable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from raytrack.state.objects import identity, is_tensor, wrappers


def replicated(objects: list[Any]) -> dict[Hashable, bool]:
    """Say, by the identity of each such tensor, whether it is this rank's to save. The ranks agree without talking.

    They are DDP's parameters, and the state that torch's own optimizers keep for them. Buffers differ between ranks
    until the next forward pass, and another library's optimizer may keep a different state on each.
    """
    optimizers = [value for value in objects if _is_torchs_optimizer(value)]
    shared = _ddp_parameters(objects)
    if not shared:
        return {}
    rank = dist.get_rank()
    loads = [0] * dist.get_world_size()  # The bytes that each rank has been given so far.
    is_mine: dict[Hashable, bool] = {}
    for parameter in sorted(shared, key=lambda parameter: -parameter.nbytes):
        kept = [value for optimizer in optimizers for value in optimizer.state.get(parameter, {}).values()]
        tensors = [tensor for tensor in (parameter, *kept) if is_tensor(tensor) and tensor.numel()]
        owner = loads.index(min(loads))
        loads[owner] += sum(tensor.nbytes for tensor in tensors)
        is_mine.update({identity(tensor): owner == rank for tensor in tensors})
    return is_mine


def _is_torchs_optimizer(value: Any) -> bool:
    return isinstance(value, torch.optim.Optimizer) and type(value).__module__.startswith("torch.optim.")


def _ddp_parameters(objects: list[Any]) -> list[torch.Tensor]:
    """List, once each, the parameters that DDP keeps equal on every rank."""
    by_id = {}
    for ddp in _ddp_over_all_ranks(objects):
        for name, parameter in ddp.module.named_parameters():
            if name not in ddp.parameters_to_ignore and type(parameter) is torch.nn.Parameter:
                by_id[id(parameter)] = parameter
    return list(by_id.values())


def _ddp_over_all_ranks(objects: list[Any]) -> Iterator[DistributedDataParallel]:
    for value in objects:
        if not isinstance(value, torch.nn.Module):
            continue
        for module in wrappers(value):
            if isinstance(module, DistributedDataParallel) and module.process_group.size() == dist.get_world_size():
                yield module
