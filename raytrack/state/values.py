"""Restore in place what was pickled whole: containers, arrays, and objects that have no ``state_dict``.

Each mutable part of the unpickled value is first paired with the loop's own. Then the loop's parts are filled with
copies in which every paired part stands for its partner, so that what refers to a part finds the loop's.
"""

import copy
import copyreg
import datetime
import types
from array import array
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from enum import Enum
from numbers import Number
from pathlib import PurePath
from typing import Any
from uuid import UUID

import numpy as np

from raytrack._log import logger
from raytrack.state.objects import SCALARS, accessors, is_object, is_tensor, is_torchs, is_writable, memory

_SEQUENCES = (list, deque, bytearray, array)
_IMMUTABLE = (
    *(str, bytes, Number, range, slice, Enum, PurePath, UUID, type, types.FunctionType, types.BuiltinFunctionType),
    *(datetime.date, datetime.time, datetime.timedelta, datetime.tzinfo, np.generic, np.dtype),
    *(tuple, frozenset),
)


def is_mutable(value: Any) -> bool:
    frozen = getattr(getattr(type(value), "__dataclass_params__", None), "frozen", False)
    return not (value is None or frozen or _is_of_immutable_type(value))


def _is_of_immutable_type(value: Any) -> bool:
    return isinstance(value, _IMMUTABLE) or is_torchs(value, "dtype") or is_torchs(value, "device")


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or is_torchs(value, "Tensor")


def can_fill(value: Any) -> bool:
    """Say whether a load can change this value in place."""
    if is_torchs(value, "Tensor"):
        return is_tensor(value)
    known = (dict, set, *_SEQUENCES, np.ndarray, np.random.RandomState)
    return isinstance(value, known) or is_object(value) or _attributes(value) is not None


def children(value: Any) -> dict[Any, Any]:
    """Return the parts of a value that may be mutable themselves, by key."""
    if is_torchs(value, "nn.Module"):
        return {**dict(value.named_parameters()), **dict(value.named_buffers())}
    items: Iterable[tuple[Any, Any]]
    if isinstance(value, dict):
        items = value.items()
    elif isinstance(value, list | tuple | deque):
        items = enumerate(value)
    elif _is_of_immutable_type(value) or _is_array(value) or is_object(value):
        return {}
    else:
        items = (_attributes(value) or {}).items()
    return {key: item for key, item in items if type(item) not in SCALARS}


def walk(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yield the value and all its parts, by name. One that is met again is given again, but not entered."""
    entered = {}  # It keeps each value alive, so that no id is used twice.
    stack = [(name, value)]
    while stack:
        name, value = stack.pop()
        yield name, value
        if id(value) not in entered:
            entered[id(value)] = value
            stack += reversed([(f"{name}.{key}", item) for key, item in children(value).items()])


def walk_state(state: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Walk each entry of a state."""
    for key, value in list(state.items()):
        yield from walk(value, str(key))


def _attributes(value: Any) -> dict[str, Any] | None:
    """Return what pickle would store of an object, if that is attributes and nothing else."""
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
    if not isinstance(state, tuple):  # With slots, it is a pair of dicts.
        state = (state,)
    attributes: dict[str, Any] = {}
    for part in state:
        if isinstance(part, dict):
            attributes.update(part)
    return attributes


class Owners:
    """Decides which name gets memory that several share in the fresh state, but that had come apart by the save.

    ``shared`` has, for each name that shared its memory at the save, the first name of that memory.
    """

    def __init__(self, shared: dict[str, str]) -> None:
        self._shared = shared
        self._owners: dict[Hashable, str] = {}

    def claim(self, value: Any, name: str, first_name: str | None = None) -> bool:
        """Say whether ``name`` may be restored into this value. The first to ask gets it."""
        owner = self._shared.get(name, first_name or name)
        place = memory(value)
        return place is None or self._owners.setdefault(place, owner) == owner


def refill(state: dict[str, Any], restored: dict[str, Any], owners: Owners, ready: list[Any]) -> None:
    """Give the state what was restored, in place where it can. ``ready`` has the parts that need no further copy."""
    pairing = _Pairing(owners, ready)
    pairing.pair_all(state, restored)
    for live, saved in pairing.pairs.values():
        _fill(live, saved, pairing.translated)
    state.update(pairing.translated(restored))


class _Pairing:
    """Pairs each ``saved`` part with the loop's ``live`` one that is to be filled from it."""

    def __init__(self, owners: Owners, ready: list[Any]) -> None:
        self._owners = owners
        self._stand_ins = {id(part): part for part in ready}  # By the saved part's id. It is ``deepcopy``'s memo.
        self.pairs: dict[int, tuple[Any, Any]] = {}  # By the live part's id.

    def translated(self, saved: Any) -> Any:
        """Copy a saved value, with each paired part replaced by its live one."""
        return copy.deepcopy(saved, self._stand_ins)

    def pair_all(self, state: dict[str, Any], restored: dict[str, Any]) -> None:
        arrays = []
        entered = set()
        queue = deque((str(key), state.get(key), item) for key, item in restored.items())
        while queue:
            name, live, saved = queue.popleft()
            if live is saved or (id(live), id(saved)) in entered:
                continue
            entered.add((id(live), id(saved)))
            if _is_array(live):
                arrays.append((name, live, saved))
            elif _same_kind(live, saved):
                queue += self._pair_container(name, live, saved)
        # These come last, as a module has the first claim to its weights.
        for name, live, saved in arrays:
            if is_torchs(live, "Tensor") and id(saved) in self._stand_ins:
                continue
            if _fits(name, live, saved) and self._owners.claim(live, name):
                self._pair(live, saved)

    def _pair_container(self, name: str, live: Any, saved: Any) -> list[tuple[str, Any, Any]]:
        """Pair a container or an object if it can be filled, and return its parts that are still to be paired."""
        if is_mutable(live):
            if not (can_fill(live) and self._owners.claim(live, name)):
                return []
            self._pair(live, saved)
        live_parts = children(live)
        unpaired = []
        for key, saved_part in children(saved).items():
            if key not in live_parts:
                continue
            if is_torchs(live, "nn.Module"):  # Its load_state_dict fills its weights.
                self._owners.claim(live_parts[key], f"{name}.{key}")
                self._stand_ins[id(saved_part)] = live_parts[key]
            else:
                unpaired.append((f"{name}.{key}", live_parts[key], saved_part))
        return unpaired

    def _pair(self, live: Any, saved: Any) -> None:
        self.pairs[id(live)] = live, saved
        self._stand_ins.setdefault(id(saved), live)


def _same_kind(live: Any, saved: Any) -> bool:
    if is_torchs(live, "nn.Module"):  # A lazy one changes its class.
        return is_torchs(saved, "nn.Module")
    return type(live) is type(saved) and (not isinstance(live, array) or live.typecode == saved.typecode)


def _fits(name: str, live: Any, saved: Any) -> bool:
    """Say whether a saved tensor or array can be written into the live one. Warn if one of the same kind cannot."""
    if is_torchs(live, "Tensor"):
        if not (is_tensor(live) and is_tensor(saved)):
            return False
        fits = is_writable(live) and (live.shape == saved.shape or not live.requires_grad)
    elif type(live) is type(saved):
        fits = live.flags.writeable and (live.shape, live.dtype) == (saved.shape, saved.dtype)
    else:
        return False
    if not fits:
        logger.warning(
            f"{name!r} is replaced in the state, as {saved.dtype} {tuple(saved.shape)} cannot be written into it. "
            "Read it from the state after load_state."
        )
    return bool(fits)


def _fill(live: Any, saved: Any, translated: Callable[[Any], Any]) -> None:
    if is_torchs(live, "Tensor"):
        if live.requires_grad or (live.shape, live.dtype) == (saved.shape, saved.dtype):
            live.copy_(saved)
        else:
            live.data = saved.to(live.device)
    elif isinstance(live, np.ndarray):
        live[...] = saved
    elif isinstance(live, np.random.RandomState):
        live.set_state(saved.get_state(legacy=False))
    elif is_object(live) and is_object(saved):
        _fill_object(live, saved)
    elif isinstance(live, (dict, set, *_SEQUENCES)):
        _fill_container(live, saved, translated)
    else:
        attributes = _attributes(saved) or {}
        for name in (_attributes(live) or {}).keys() - attributes.keys():
            object.__delattr__(live, name)
        for name, item in translated(attributes).items():
            object.__setattr__(live, name, item)


def _fill_object(live: Any, saved: Any) -> None:
    target = accessors(live)
    source = accessors(saved)
    assert target and source
    target.set(source.get())


def _fill_container(live: Any, saved: Any, translated: Callable[[Any], Any]) -> None:
    if isinstance(live, dict):
        live.clear()
        for key, item in translated(dict(saved)).items():  # A Counter's update would add.
            live[key] = item
    elif isinstance(live, set):
        live.clear()
        live.update(translated(list(saved)))
    elif isinstance(live, deque):
        live.clear()
        live.extend(translated(list(saved)))
    elif isinstance(live, list):
        del live[:]
        live.extend(translated(list(saved)))
    else:  # A bytearray or an array holds only numbers.
        del live[:]
        live.extend(saved)
    if getattr(saved, "__dict__", None):
        vars(live).update(translated(dict(vars(saved))))
