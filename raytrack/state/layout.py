"""Takes a state apart into named tensors, named plain values, and the layout that puts them together again.

Names are DCP's: the keys down to a value, joined by dots. DCP alone cannot restore a state, because it makes every key
a string, drops empty dicts, and loads only what the target already has. So the layout is stored too, as one more
value. It is a tree of plain tuples, which ties a checkpoint to none of raytrack's classes:

    (VALUE, name)                       anything with no tensor or object in it, pickled whole
    (TENSOR, name, first name)          the two names differ for a tensor that is tied to an earlier one
    (DICT, empty dict, {key: node})     the empty dict carries the type, and a module's version numbers
    (SEQUENCE, type, [node])
    (OBJECT, node, parameter shapes)    the shapes are an optimizer's, and None for any other object
"""

import copy
import io
import pickle
from collections.abc import Hashable
from typing import Any

import torch

from raytrack.state.objects import accessors, holds, identity, is_object, is_tensor, parameters

VALUE, TENSOR, DICT, SEQUENCE, OBJECT = "value", "tensor", "dict", "sequence", "object"
RESERVED = "_raytrack"
LAYOUT = f"{RESERVED}.layout"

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
        self.objects: list[Any] = []
        self._first_names: dict[Hashable, str] = {}
        layout = {key: self._add(value, (str(key),)) for key, value in state.items()}
        self._add(pickle.dumps(layout), (RESERVED, "layout"))

    def _add(self, value: Any, path: Path) -> Node:
        if is_tensor(value):
            name = self._claim(path)
            self.tensors[name], self.identities[name] = value, identity(value)
            return TENSOR, name, self._first_names.setdefault(self.identities[name], name)
        if access := accessors(value):
            self.objects.append(value)
            is_optimizer = isinstance(value, torch.optim.Optimizer)
            shapes = [tuple(parameter.shape) for parameter in parameters(value)] if is_optimizer else None
            return OBJECT, self._add(access.get(), path), shapes
        if not holds(value, is_tensor, is_object):
            name = self._claim(path)
            self.values[name] = _serialize(value, name)
            return VALUE, name
        if isinstance(value, dict):
            empty = copy.copy(value)
            empty.clear()
            return DICT, empty, {key: self._add(item, (*path, str(key))) for key, item in value.items()}
        return SEQUENCE, type(value), [self._add(item, (*path, str(at))) for at, item in enumerate(value)]

    def _claim(self, path: Path) -> str:
        name = name_of(path)
        if name in self.paths:
            raise ValueError(f"two entries of the state would both be stored as {name!r}; rename one")
        self.paths[name] = path
        return name


def _serialize(value: Any, name: str) -> bytes:
    stream = io.BytesIO()
    try:
        # DCP reads a plain value with torch.load.
        torch.save(value, stream, pickle_protocol=5)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise TypeError(f"{name!r} in the state has no state_dict, and cannot be pickled: {error}") from error
    return stream.getvalue()
