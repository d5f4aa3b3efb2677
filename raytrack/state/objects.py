"""What a state may hold, and how the state of each kind of object is read and set."""

import random
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.nn.parameter import is_lazy

SCALARS = frozenset({int, float, str, bool, bytes, type(None)})
_WRAPPED = frozenset({"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})


class Accessors(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], Any]


def accessors(value: Any) -> Accessors | None:
    """How to read and set the state of an object that is restored in place. None for any other value."""
    if isinstance(value, torch.nn.Module):
        # Without their wrappers, a model's weights have the same names however it is run.
        *_, value = wrappers(value)
    if isinstance(value, torch.Generator):
        return Accessors(value.get_state, value.set_state)
    if isinstance(value, random.Random):
        return Accessors(value.getstate, value.setstate)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return Accessors(lambda: bits.state, lambda state: setattr(bits, "state", state))
    if callable(getattr(type(value), "state_dict", None)):
        return Accessors(value.state_dict, lambda state: value.load_state_dict(state))
    return None


def wrappers(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """This module, then each one inside DDP or ``torch.compile``, down to the model itself."""
    yield module
    children = dict(module.named_children())
    if isinstance(module, DistributedDataParallel | DataParallel):
        yield from wrappers(module.module)
    elif "_orig_mod" in children:
        yield from wrappers(children["_orig_mod"])


def plain_name(name: str) -> str:
    """A weight's name without what DDP, ``torch.compile`` and activation checkpointing add to it, at any depth."""
    if "mod" not in name:
        return name
    return ".".join(part for part in name.split(".") if part not in _WRAPPED)


def is_tensor(value: Any) -> bool:
    """Whether this fits a plain host buffer. Sparse and quantized tensors, and subclasses, are pickled instead."""
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter, DTensor)
        and value.layout == torch.strided
        and not (value.is_quantized or value.is_nested)
    )


def is_writable(tensor: torch.Tensor) -> bool:
    expanded = any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return not (expanded or tensor.is_inference())


def is_object(value: Any) -> bool:
    return accessors(value) is not None


def holds(value: Any, *tests: Callable[[Any], bool]) -> bool:
    """Whether this value, or one in its nested dicts, lists and tuples, passes one of the tests."""
    if any(test(value) for test in tests):
        return True
    if not isinstance(value, dict | list | tuple):
        return False
    items = value.values() if isinstance(value, dict) else value
    return any(holds(item, *tests) for item in items if type(item) not in SCALARS)


def parameters(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """In the order by which an optimizer's ``state_dict`` numbers them."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def shapes(optimizer: torch.optim.Optimizer) -> list[tuple[int, ...] | None]:
    """A lazy parameter has none until its first use."""
    return [None if is_lazy(parameter) else tuple(parameter.shape) for parameter in parameters(optimizer)]


def local(tensor: torch.Tensor) -> torch.Tensor:
    """The part of a tensor that this rank holds."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    return tensor.to_local() if type(tensor) is DTensor else tensor


def identity(tensor: torch.Tensor) -> Hashable:
    """Equal for tied tensors, while both are alive. ``id`` is not, since ``state_dict`` detaches each one anew."""
    part = local(tensor) if type(tensor) is DTensor else tensor
    return part.device, part.data_ptr(), part.dtype, part.shape, part.stride(), part.is_conj()


def memory(value: Any) -> Hashable | None:
    """Equal for two values if a change to one would show in the other. None if it has no elements."""
    if isinstance(value, np.ndarray):
        return ("at", value.ctypes.data) if value.size else None
    if is_tensor(value):
        part = local(value) if type(value) is DTensor else value
        return ("at", part.data_ptr()) if part.numel() else None
    return id(value)
