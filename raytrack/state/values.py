"""Restores in place what was pickled whole: containers, arrays, and objects that have no ``state_dict``.

Each mutable part of the unpickled value is first paired with the loop's own. Then the loop's parts are filled with
copies in which every paired part stands for its partner, so that what refers to a part finds the loop's.
"""

import copy
import copyreg
import datetime
import types
from array import array
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from enum import Enum
from numbers import Number
from pathlib import PurePath
from typing import Any
from uuid import UUID

import numpy as np
import torch

from raytrack._log import logger
from raytrack.state.objects import SCALARS, accessors, is_object, is_tensor, is_writable, memory

_SEQUENCES = (list, deque, bytearray, array)
_IMMUTABLE = (
    *(str, bytes, Number, range, slice, Enum, PurePath, UUID, type, types.FunctionType, types.BuiltinFunctionType),
    *(datetime.date, datetime.time, datetime.timedelta, datetime.tzinfo, np.generic, np.dtype),
    *(torch.dtype, torch.device, tuple, frozenset),
)


def is_mutable(value: Any) -> bool:
    frozen = getattr(getattr(type(value), "__dataclass_params__", None), "frozen", False)
    return not (value is None or frozen or isinstance(value, _IMMUTABLE))


def can_fill(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return is_tensor(value)
    known = (dict, set, *_SEQUENCES, np.ndarray, np.random.RandomState)
    return isinstance(value, known) or is_object(value) or _attributes(value) is not None


def children(value: Any) -> dict[Any, Any]:
    """The parts that may be mutable themselves."""
    if isinstance(value, torch.nn.Module):
        return {**dict(value.named_parameters()), **dict(value.named_buffers())}
    if isinstance(value, dict | list | tuple | deque):
        items: Any = value.items() if isinstance(value, dict) else enumerate(value)
    elif isinstance(value, (*_IMMUTABLE, torch.Tensor, np.ndarray)) or is_object(value):
        return {}
    else:
        items = (_attributes(value) or {}).items()
    return {key: item for key, item in items if type(item) not in SCALARS}


def walk(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """The value and all its parts, by name. One that is met again is given again, but not entered."""
    entered, stack = {}, [(name, value)]
    while stack:
        name, value = stack.pop()
        yield name, value
        if id(value) not in entered:
            entered[id(value)] = value
            stack += reversed([(f"{name}.{key}", item) for key, item in children(value).items()])


def _attributes(value: Any) -> dict[str, Any] | None:
    """What pickle would store of an object, if that is attributes and nothing else."""
    try:
        make, arguments, *rest = value.__reduce_ex__(4)
    except Exception:  # Pickling it names the fault.
        return None
    state, *items = rest or [None]
    bare = make is copyreg.__newobj__ and len(arguments) == 1  # type: ignore[attr-defined]
    if not (bare or type(value) is types.SimpleNamespace) or any(items):
        return None
    if hasattr(value, "__setstate__") and not hasattr(value, "__dataclass_fields__"):
        return None
    if isinstance(state, list):  # A frozen dataclass with slots.
        return dict(zip(value.__dataclass_fields__, state, strict=False))
    parts = state if isinstance(state, tuple) else (state,)
    return {key: item for part in parts if isinstance(part, dict) for key, item in part.items()}


class Owners:
    """One thing in a fresh state may stand for several that had come apart by the save. The first to ask gets it."""

    def __init__(self, shared: dict[str, str]) -> None:
        self._shared = shared
        self._owners: dict[Hashable, str] = {}

    def claim(self, value: Any, name: str, first_name: str | None = None) -> bool:
        owner = self._shared.get(name, first_name or name)
        return (place := memory(value)) is None or self._owners.setdefault(place, owner) == owner


def refill(state: dict[str, Any], restored: dict[str, Any], owners: Owners, ready: list[Any]) -> None:
    """``ready`` has the parts of ``restored`` that are to be used as they are."""
    memo = {id(part): part for part in ready}
    pairs, loose, entered = {}, [], set()
    queue = deque((str(key), state.get(key), item) for key, item in restored.items())
    while queue:
        name, own, saved = queue.popleft()
        if own is saved or (id(own), id(saved)) in entered:
            continue
        entered.add((id(own), id(saved)))
        if isinstance(own, torch.Tensor | np.ndarray):
            loose.append((name, own, saved))
            continue
        if not _same_kind(own, saved):
            continue
        if is_mutable(own):
            if not (can_fill(own) and owners.claim(own, name)):
                continue
            pairs[id(own)] = own, saved
            memo.setdefault(id(saved), own)
        parts = children(own)
        for key, item in children(saved).items():
            if key in parts and isinstance(own, torch.nn.Module):
                owners.claim(parts[key], f"{name}.{key}")
                memo[id(item)] = parts[key]
            elif key in parts:
                queue.append((f"{name}.{key}", parts[key], item))
    # These come last, as a module has the first claim to its weights.
    for name, own, saved in loose:
        if isinstance(own, torch.Tensor) and id(saved) in memo:
            continue
        if _fits(name, own, saved) and owners.claim(own, name):
            pairs[id(own)] = own, saved
            memo.setdefault(id(saved), own)
    for own, saved in pairs.values():
        _fill(own, saved, lambda part: copy.deepcopy(part, memo))
    state.update(copy.deepcopy(restored, memo))


def _same_kind(own: Any, saved: Any) -> bool:
    if isinstance(own, torch.nn.Module):  # A lazy one changes its class.
        return isinstance(saved, torch.nn.Module)
    return type(own) is type(saved) and (not isinstance(own, array) or own.typecode == saved.typecode)


def _fits(name: str, own: Any, saved: Any) -> bool:
    if isinstance(own, torch.Tensor):
        if not (is_tensor(own) and is_tensor(saved)):
            return False
        fits = is_writable(own) and (own.shape == saved.shape or not own.requires_grad)
    elif type(own) is type(saved):
        fits = own.flags.writeable and (own.shape, own.dtype) == (saved.shape, saved.dtype)
    else:
        return False
    if not fits:
        logger.warning(
            f"{name!r} is replaced in the state, as {saved.dtype} {tuple(saved.shape)} cannot be written into it. "
            "Read it from the state after load_state."
        )
    return bool(fits)


def _fill(own: Any, saved: Any, translated: Callable[[Any], Any]) -> None:
    if isinstance(own, torch.Tensor):
        if own.requires_grad or (own.shape, own.dtype) == (saved.shape, saved.dtype):
            own.copy_(saved)
        else:
            own.data = saved.to(own.device)
    elif isinstance(own, np.ndarray):
        own[...] = saved
    elif isinstance(own, np.random.RandomState):
        own.set_state(saved.get_state(legacy=False))
    elif (access := accessors(own)) and (source := accessors(saved)):
        access.set(source.get())
    elif isinstance(own, (dict, set, *_SEQUENCES)):
        if isinstance(own, dict):
            own.clear()
            for key, item in translated(dict(saved)).items():  # A Counter's update would add.
                own[key] = item
        elif isinstance(own, set):
            own.clear()
            own.update(translated(list(saved)))
        else:
            own.clear() if isinstance(own, deque) else own.__delitem__(slice(None))
            own.extend(translated(list(saved)) if isinstance(own, list | deque) else saved)
        if getattr(saved, "__dict__", None):
            vars(own).update(translated(dict(vars(saved))))
    else:
        attributes = _attributes(saved) or {}
        for key in (_attributes(own) or {}).keys() - attributes.keys():
            object.__delattr__(own, key)
        for key, item in translated(attributes).items():
            object.__setattr__(own, key, item)
