"""Takes a state apart into named tensors, named plain values, and the layout that puts them together again.

Names are DCP's: the keys down to a value, joined by dots. DCP alone cannot restore a state, because it makes every key
a string, drops empty dicts, and loads only what the target already has. So the layout is stored too, as one more
value. It is a tree of plain tuples, which ties a checkpoint to none of raytrack's classes:

    (VALUE, name)                       anything with no tensor or object in it, pickled whole
    (VALUE, name, [node])               the same, but its large arrays are apart, as pickle's out-of-band buffers
    (TENSOR, name, first name, device)  the two names differ for a tensor that is tied to an earlier one
    (DICT, empty dict, {key: node})     the empty dict carries the type, and a module's version numbers
    (SEQUENCE, type, [node])
    (OBJECT, node, parameter shapes)    the shapes are an optimizer's, and None for any other object

Another value has the notes by which a load is mended and checked. Older checkpoints lack it, and a tensor's device.
"""

import copy
import io
import pickle
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np
import torch

from raytrack.state import fingerprints, hyperparameters
from raytrack.state.objects import SCALARS, accessors, holds, identity, is_object, is_tensor, memory, shapes
from raytrack.state.values import is_mutable, walk

VALUE, TENSOR, DICT, SEQUENCE, OBJECT = "value", "tensor", "dict", "sequence", "object"
RESERVED = "_raytrack"
LAYOUT = f"{RESERVED}.layout"
NOTES = f"{RESERVED}.notes"
LARGE = 2**20  # An array of this many bytes is staged like a tensor, as pickling it would copy it several times.
_DUMP = partial(torch.save, pickle_protocol=5)  # DCP reads a plain value with torch.load.
_USUAL = SCALARS | {dict, list, tuple, set, np.ndarray, np.float32, np.float64, np.int64}

Node = tuple[Any, ...]
Path = tuple[str, ...]


def path_on_rank(name: str, rank: int) -> Path:
    """Where a rank stores an entry that is not the same as rank 0's."""
    return RESERVED, f"rank{rank}", name


def name_of(path: Path) -> str:
    return ".".join(path)


class Parts:
    """A state, taken apart. The values are copies already; the tensors are still the loop's own."""

    def __init__(self, state: dict[str, Any]) -> None:
        if not isinstance(state, dict):
            raise TypeError(f"state must be a dict, such as {{'model': model}}, not a {type(state).__name__}")
        if RESERVED in state:
            raise ValueError(f"the key {RESERVED!r} of a state is raytrack's own; choose another")
        self.tensors: dict[str, torch.Tensor] = {}
        self.identities: dict[str, Hashable] = {}
        self.values: dict[str, bytes] = {}
        self.paths: dict[str, Path] = {}
        self.objects: dict[str, Any] = {}
        self.unusual: dict[str, Any] = {}  # The first part of each uncommon type in each pickled value.
        self.first_names: dict[Hashable, str] = {}  # By memory.
        self._tied: dict[Hashable, str] = {}
        self._shared: dict[str, str] = {}
        self._alive: list[Any] = []  # An id or an address tells two things apart only while both are there.
        layout = {key: self._add(value, (str(key),)) for key, value in state.items()}
        self._keep(_serialize(layout, "a key or a container", pickle.dump), (RESERVED, "layout"))
        self._claim((RESERVED, "notes"))

    def notes(self, copies: dict[Hashable, torch.Tensor]) -> Callable[[], dict[str, bytes]]:
        """The fingerprint is drawn later, from the ``copies`` by identity, so that the loop does not wait for it."""
        owners = checked(self.objects)
        for name in owners.keys() - self.objects.keys():
            # An object may refer to a module that it does not save.
            if not all(memory(one) in self.first_names for _, one, _ in fingerprints.tensors_of(owners[name], True)):
                del owners[name]
        configured = {name: hyperparameters.configured(one) for name, one in owners.items()}
        known = dict(zip(map(id, self.tensors.values()), self.identities.values(), strict=True))
        now, later = [], []
        for owner, name, tensor, kind in fingerprints.entries(owners):
            is_whole = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
            if is_whole and (staged := copies.get(known.get(id(tensor)) or identity(tensor))) is not None:
                later.append((owner, name, staged, kind))
            else:
                now.append((owner, name, tensor, kind))
        begun, shared = fingerprints.add({name: {} for name in owners}, now), self._shared

        def finish() -> dict[str, bytes]:
            notes = {"shared": shared, "configured": configured, "fingerprint": fingerprints.add(begun, later)}
            return {NOTES: _serialize(pickle.dumps(notes), NOTES, _DUMP)}

        return finish

    def _add(self, value: Any, path: Path) -> Node:
        if is_tensor(value):
            name = self._claim(path)
            if value.is_meta:
                raise ValueError(f"{name!r} in the state is on the meta device, so it has no values to save")
            self.tensors[name] = value
            key: Any = identity(value)
            self.identities[name] = key
            if key[1] and (first := self.first_names.setdefault(("at", key[1]), name)) != name:
                self._shared[name] = first
            return TENSOR, name, self._tied.setdefault(key, name), "cuda" if value.is_cuda else "cpu"
        # An optimizer has such a dict for each parameter, so they are worth a short way.
        if type(value) is dict and value and set(map(type, value.values())) == {torch.Tensor}:
            self._meet(name_of(path), value)
            return DICT, {}, {key: self._add(item, (*path, str(key))) for key, item in value.items()}
        if not holds(value, is_tensor, is_object):
            return self._value(value, path)
        self._meet(name_of(path), value)
        if access := accessors(value):
            self.objects[name_of(path)] = value
            is_optimizer = isinstance(value, torch.optim.Optimizer)
            return OBJECT, self._add(access.get(), path), shapes(value) if is_optimizer else None
        if isinstance(value, dict):
            empty = copy.copy(value)
            empty.clear()
            return DICT, empty, {key: self._add(item, (*path, str(key))) for key, item in value.items()}
        if type(value) not in (list, tuple) and not hasattr(value, "_make"):
            return self._value(value, path)  # Only pickle knows how to make one.
        return SEQUENCE, type(value), [self._add(item, (*path, str(at))) for at, item in enumerate(value)]

    def _value(self, value: Any, path: Path) -> Node:
        kinds, large = set(_USUAL), False
        for name, part in walk(value, name_of(path)):
            self._meet(name, part)
            large |= isinstance(part, np.ndarray) and part.nbytes >= LARGE
            if is_object(part):
                self.objects[name] = part
            if type(part) not in kinds and not is_tensor(part):
                kinds.add(type(part))
                self.unusual[name] = part
        if not large:
            return VALUE, self._keep(value, path)
        nodes: list[Node] = []

        def in_band(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes < LARGE or raw.readonly:
                return True
            nodes.append(self._add(torch.frombuffer(raw, dtype=torch.uint8), (RESERVED, *path, str(len(nodes)))))
            return False

        dump = partial(pickle.dump, protocol=5, buffer_callback=in_band)
        return VALUE, self._keep(_serialize(value, repr(name_of(path)), dump), path), nodes

    def _meet(self, name: str, value: Any) -> None:
        if (type(value) is dict or is_mutable(value)) and (place := memory(value)):
            self._alive.append(value)
            if (first := self.first_names.setdefault(place, name)) != name:
                self._shared[name] = first

    def _keep(self, value: Any, path: Path) -> str:
        name = self._claim(path)
        self.values[name] = _serialize(value, repr(name), _DUMP)
        return name

    def _claim(self, path: Path) -> str:
        name = name_of(path)
        if name in self.paths:
            raise ValueError(f"two entries of the state would both be stored as {name!r}; rename one")
        self.paths[name] = path
        return name


def checked(objects: dict[str, Any]) -> dict[str, Any]:
    """The modules and optimizers among these objects, and those that the others have as attributes."""
    kinds = (torch.nn.Module, torch.optim.Optimizer)
    found = {name: one for name, one in objects.items() if isinstance(one, kinds)}
    for name in [name for name in objects if name not in found]:
        for key, one in getattr(objects[name], "__dict__", {}).items():
            if isinstance(one, kinds) and all(one is not other for other in found.values()):
                found[f"{name}.{key}"] = one
    return found


def objects_in(state: dict[str, Any]) -> dict[str, Any]:
    return {name: part for key, value in list(state.items()) for name, part in walk(value, str(key)) if is_object(part)}


def _serialize(value: Any, what: str, dump: Callable[[Any, io.BytesIO], None]) -> bytes:
    stream = io.BytesIO()
    try:
        dump(value, stream)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise TypeError(f"{what} in the state has no state_dict, and cannot be pickled: {error}") from error
    return stream.getvalue()
