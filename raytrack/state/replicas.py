"""Divides among the ranks the tensors that DDP keeps equal on all of them, so that each stages only its share."""

from collections.abc import Hashable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from raytrack.state.objects import identity, is_tensor, wrappers


def replicated(objects: list[Any]) -> dict[Hashable, bool]:
    """For the identity of each such tensor, whether it is this rank's to save. The ranks agree without talking.

    They are DDP's parameters, and the state that torch's own optimizers keep for them. Buffers differ between ranks
    until the next forward pass, and another library's optimizer may keep a different state on each.
    """
    optimizers = [
        each
        for each in objects
        if isinstance(each, torch.optim.Optimizer) and type(each).__module__.startswith("torch.optim.")
    ]
    shared = _ddp_parameters(objects)
    if not shared:
        return {}
    rank, loads = dist.get_rank(), [0] * dist.get_world_size()
    mine = {}
    for parameter in sorted(shared, key=lambda parameter: -parameter.nbytes):
        kept = [value for optimizer in optimizers for value in optimizer.state.get(parameter, {}).values()]
        tensors = [tensor for tensor in (parameter, *kept) if is_tensor(tensor) and tensor.numel()]
        owner = loads.index(min(loads))
        loads[owner] += sum(tensor.nbytes for tensor in tensors)
        mine.update({identity(tensor): owner == rank for tensor in tensors})
    return mine


def _ddp_parameters(objects: list[Any]) -> list[torch.Tensor]:
    found = {
        id(parameter): parameter
        for each in objects
        if isinstance(each, torch.nn.Module)
        for module in wrappers(each)
        if isinstance(module, DistributedDataParallel) and module.process_group.size() == dist.get_world_size()
        for name, parameter in module.module.named_parameters()
        if name not in module.parameters_to_ignore and type(parameter) is torch.nn.Parameter
    }
    return list(found.values())
