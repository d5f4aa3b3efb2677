"""What a state may hold, and how each kind of object is read and set. The rest of ``state/`` builds on this.

It does not import torch, which a program without tensors would wait seconds for.
"""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cache
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    import torch

SCALARS = frozenset({int, float, str, bool, bytes, type(None)})
_WRAPPED = frozenset({"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})


class StateMismatchError(ValueError):
    """The state does not fit the checkpoint. Nothing in it has been changed."""


def is_torchs(value: Any, kind: str) -> bool:
    """``isinstance`` for a class of torch's, such as ``"nn.Module"``. Until torch is imported, no value is of one."""
    return "torch" in sys.modules and isinstance(value, _from_torch(kind))


@cache
def _from_torch(name: str) -> Any:
    import torch

    return attrgetter(name)(torch)


class Accessors(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], Any]


def accessors(value: Any) -> Accessors | None:
    """Return how to read and set an object that is restored in place, or ``None`` for any other value."""
    if is_torchs(value, "nn.Module"):
        # Without their wrappers, a model's weights have the same names however it is run.
        *_, value = wrappers(value)
    if is_torchs(value, "Generator"):
        return Accessors(value.get_state, value.set_state)
    if isinstance(value, random.Random):
        return Accessors(value.getstate, value.setstate)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return Accessors(lambda: bits.state, lambda state: setattr(bits, "state", state))
    if has_state_dict(value):
        return Accessors(value.state_dict, lambda state: value.load_state_dict(state))
    return None


def has_state_dict(value: Any) -> bool:
    return callable(getattr(type(value), "state_dict", None))


def wrappers(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Yield this module, then each one inside DDP or ``torch.compile``, down to the model itself."""
    yield module
    children = dict(module.named_children())
    if is_torchs(module, "nn.parallel.DistributedDataParallel") or is_torchs(module, "nn.DataParallel"):
        yield from wrappers(module.module)
    elif "_orig_mod" in children:
        yield from wrappers(children["_orig_mod"])


def plain_name(name: str) -> str:
    """Strip a weight's name of what DDP, ``torch.compile`` and activation checkpointing add to it, at any depth."""
    if "mod" not in name:
        return name
    return ".".join(part for part in name.split(".") if part not in _WRAPPED)


def is_tensor(value: Any) -> bool:
    """Say whether this fits a plain host buffer. Sparse and quantized tensors, and subclasses, are pickled instead."""
    if not is_torchs(value, "Tensor"):
        return False
    is_usual = type(value) in (_from_torch("Tensor"), _from_torch("nn.Parameter")) or _is_dtensor(value)
    return is_usual and value.layout == _from_torch("strided") and not (value.is_quantized or value.is_nested)


def _is_dtensor(tensor: torch.Tensor) -> bool:
    """It goes by the name, as importing the class takes a second."""
    return type(tensor).__name__ == "DTensor"


def is_writable(tensor: torch.Tensor) -> bool:
    expanded = any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return not (expanded or tensor.is_inference())


def is_object(value: Any) -> bool:
    return accessors(value) is not None


def holds(value: Any, *tests: Callable[[Any], bool]) -> bool:
    """Say whether this value, or one in its nested dicts, lists and tuples, passes one of the tests."""
    if any(test(value) for test in tests):
        return True
    if not isinstance(value, dict | list | tuple):
        return False
    items: Iterable[Any] = value
    if isinstance(value, dict):
        items = value.values()
    return any(holds(item, *tests) for item in items if type(item) not in SCALARS)


def parameters(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """List an optimizer's parameters, in the order by which its ``state_dict`` numbers them."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def shapes(optimizer: torch.optim.Optimizer) -> list[tuple[int, ...] | None]:
    """List the shapes of an optimizer's parameters. A lazy parameter has none until its first use."""
    return [_shape_of(parameter) for parameter in parameters(optimizer)]


def _shape_of(parameter: torch.Tensor) -> tuple[int, ...] | None:
    if is_torchs(parameter, "nn.parameter.UninitializedTensorMixin"):
        return None
    return tuple(parameter.shape)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Return the part of a tensor that this rank holds."""
    if _is_dtensor(tensor):
        with _from_torch("no_grad")():  # Detaching the DTensor itself is much slower.
            tensor = tensor.to_local()
    if tensor.requires_grad:
        return tensor.detach()
    return tensor


def identity(tensor: torch.Tensor) -> tuple[Hashable, ...]:
    """Return a key that is equal for tied tensors, while both are alive. Its second item is the tensor's address.

    ``id`` would not do, since ``state_dict`` detaches each tensor anew.
    """
    if _is_dtensor(tensor):
        tensor = local(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj()


def memory(value: Any) -> Hashable | None:
    """Return a key that is equal for two values if a change to one shows in the other, or ``None`` if it is empty."""
    if isinstance(value, np.ndarray):
        if not value.size:
            return None
        return "at", value.ctypes.data
    if is_tensor(value):
        if _is_dtensor(value):
            value = local(value)
        if not value.numel():
            return None
        return "at", value.data_ptr()
    return id(value)
