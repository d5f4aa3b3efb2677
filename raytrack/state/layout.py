"""Take a state apart into named tensors, named plain values, and the layout that puts them together again.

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

from raytrack.state import fingerprints, hyperparameters, pickling
from raytrack.state.objects import SCALARS, accessors, holds, identity, is_object, is_tensor, memory, shapes
from raytrack.state.values import is_mutable, walk, walk_state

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
    """Return where a rank stores an entry that is not the same as rank 0's."""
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
        self._tied: dict[Hashable, str] = {}  # The first name of each tensor, by identity.
        self._shared: dict[str, str] = {}  # For each later name of some memory, its first.
        self._alive: list[Any] = []  # An id or an address tells two things apart only while both are there.
        layout = {key: self._add(value, (str(key),)) for key, value in state.items()}
        self._keep(_serialize(layout, "a key or a container", pickle.dump), (RESERVED, "layout"))
        self._claim((RESERVED, "notes"))

    def notes(self, copies: dict[Hashable, torch.Tensor]) -> Callable[[], dict[str, bytes]]:
        """Return a function that serializes the notes, for the writer's thread to call.

        It draws the fingerprint from the ``copies``, which are by identity, so that the loop does not wait for that.
        Only tensors without a whole copy are sampled now.
        """
        owners = {name: owner for name, owner in checked(self.objects).items() if self._is_saved(name, owner)}
        configured = {name: hyperparameters.configured(owner) for name, owner in owners.items()}
        identities = dict(zip(map(id, self.tensors.values()), self.identities.values(), strict=True))
        now = []
        later = []
        for entry in fingerprints.entries(owners):
            tensor = entry.tensor
            staged = None
            if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided:
                staged = copies.get(identities.get(id(tensor)) or identity(tensor))
            if staged is None:
                now.append(entry)
            else:
                later.append(fingerprints.Entry(entry.owner, entry.name, staged, entry.parameter_dtype))
        begun = fingerprints.add({name: {} for name in owners}, now)
        shared = self._shared  # ``finish`` must not hold on to ``self``, which has the loop's own tensors.

        def finish() -> dict[str, bytes]:
            notes = {"shared": shared, "configured": configured, "fingerprint": fingerprints.add(begun, later)}
            return {NOTES: _serialize(pickle.dumps(notes), NOTES, _DUMP)}

        return finish

    def _is_saved(self, name: str, owner: Any) -> bool:
        """Say whether the state holds this module or optimizer. An object may refer to one that it does not save."""
        if name in self.objects:
            return True
        tensors = fingerprints.tensors_of(owner, trained_only=True)
        return all(memory(tensor) in self.first_names for _, tensor, _ in tensors)

    def _add(self, value: Any, path: Path) -> Node:
        """Take one value apart, and return its node of the layout."""
        if is_tensor(value):
            return self._tensor(value, path)
        # An optimizer has such a dict for each parameter, so they are worth a short way.
        if type(value) is dict and value and set(map(type, value.values())) == {torch.Tensor}:
            self._note_memory(name_of(path), value)
            return DICT, {}, self._add_items(value, path)
        if not holds(value, is_tensor, is_object):
            return self._value(value, path)
        self._note_memory(name_of(path), value)
        if access := accessors(value):
            self.objects[name_of(path)] = value
            contents = self._add(access.get(), path)
            if isinstance(value, torch.optim.Optimizer):
                return OBJECT, contents, shapes(value)
            return OBJECT, contents, None
        if isinstance(value, dict):
            empty = copy.copy(value)
            empty.clear()
            return DICT, empty, self._add_items(value, path)
        if type(value) not in (list, tuple) and not hasattr(value, "_make"):
            return self._value(value, path)  # Only pickle knows how to make one.
        return SEQUENCE, type(value), [self._add(item, (*path, str(index))) for index, item in enumerate(value)]

    def _add_items(self, items: dict[Any, Any], path: Path) -> dict[Any, Node]:
        return {key: self._add(item, (*path, str(key))) for key, item in items.items()}

    def _tensor(self, tensor: torch.Tensor, path: Path) -> Node:
        name = self._claim(path)
        if tensor.is_meta:
            raise ValueError(f"{name!r} in the state is on the meta device, so it has no values to save")
        its_identity = identity(tensor)
        self.tensors[name] = tensor
        self.identities[name] = its_identity
        address = its_identity[1]
        if address:
            self._note_place(name, ("at", address))  # As ``memory`` would give it.
        first_name = self._tied.setdefault(its_identity, name)
        if tensor.is_cuda:
            return TENSOR, name, first_name, "cuda"
        return TENSOR, name, first_name, "cpu"

    def _value(self, value: Any, path: Path) -> Node:
        """Pickle a value whole. Its large arrays are kept apart, as tensors."""
        kinds = set(_USUAL)
        has_large_array = False
        for name, part in walk(value, name_of(path)):
            self._note_memory(name, part)
            if isinstance(part, np.ndarray) and part.nbytes >= LARGE:
                has_large_array = True
            if is_object(part):
                self.objects[name] = part
            if type(part) not in kinds and not is_tensor(part):
                kinds.add(type(part))
                self.unusual[name] = part
        if not has_large_array:
            return VALUE, self._keep(value, path)
        nodes: list[Node] = []

        def in_band(buffer: pickle.PickleBuffer) -> bool:
            raw = buffer.raw()
            if raw.nbytes < LARGE or raw.readonly:
                return True
            nodes.append(self._add(torch.frombuffer(raw, dtype=torch.uint8), (RESERVED, *path, str(len(nodes)))))
            return False

        dump = partial(pickle.dump, protocol=5, buffer_callback=in_band)
        return VALUE, self._keep(_serialize(value, repr(name_of(path)), dump), path), nodes

    def _note_memory(self, name: str, value: Any) -> None:
        """Note where a mutable value lies, to find the names that share it."""
        if type(value) is dict or is_mutable(value):
            place = memory(value)
            if place:
                self._alive.append(value)
                self._note_place(name, place)

    def _note_place(self, name: str, place: Hashable) -> None:
        first_name = self.first_names.setdefault(place, name)
        if first_name != name:
            self._shared[name] = first_name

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
    """Find what a fingerprint covers: the modules and optimizers among these objects or among their attributes."""
    kinds = (torch.nn.Module, torch.optim.Optimizer)
    owners = {name: value for name, value in objects.items() if isinstance(value, kinds)}
    holders = [name for name in objects if name not in owners]
    for name in holders:
        for attribute, value in getattr(objects[name], "__dict__", {}).items():
            if isinstance(value, kinds) and all(value is not owner for owner in owners.values()):
                owners[f"{name}.{attribute}"] = value
    return owners


def objects_in(state: dict[str, Any]) -> dict[str, Any]:
    """Find the objects that are restored in place, at any depth, by name."""
    return {name: part for name, part in walk_state(state) if is_object(part)}


def _serialize(value: Any, what: str, dump: Callable[[Any, io.BytesIO], None]) -> bytes:
    stream = io.BytesIO()
    with pickling.dumping(what):
        dump(value, stream)
    return stream.getvalue()
