"""Fills a state from a checkpoint.

The stored layout is first walked beside the state. That finds every mismatch, and a place for every tensor, while
nothing has changed. Then DCP reads into those places, and last the objects and containers are given their contents.
"""

import copy
import pickle
from collections.abc import Callable, Hashable, Iterable
from enum import Enum
from typing import Any

import torch
import torch.distributed as dist
from pyarrow.fs import FileSystem
from torch.distributed.checkpoint import DefaultLoadPlanner
from torch.distributed.tensor import DTensor

from raytrack.state.layout import DICT, LAYOUT, OBJECT, SEQUENCE, TENSOR, VALUE, Node, name_of, path_on_rank
from raytrack.state.objects import Accessors, accessors, holds, identity, is_object, is_tensor, parameters
from raytrack.state.streams import METADATA, Reader
from raytrack.store.folder import Folder

# Gives a part of the state its restored value, once the checkpoint has been read.
Finish = Callable[[], Any]


class StateMismatchError(ValueError):
    """The state does not fit the checkpoint. Nothing in it has been changed."""


class Within(Enum):
    STATE = "state"  # Tensors must fit, and dicts and lists are refilled in place.
    MODULE = "module"  # Tensors must fit.
    OBJECT = "object"  # Its load_state_dict is the judge: a fresh optimizer or buffer has little of what it will have.


def load(state: dict[str, Any], filesystem: FileSystem, path: str, rank: int | None = None) -> None:
    """Fill the state and its objects in place. Keys that only the checkpoint has are added, unless they hold objects.

    Where the saving ranks had different values, each rank gets its own back, and a new rank gets rank 0's. ``rank``
    defaults to that of ``torch.distributed``.
    """
    if rank is None:
        rank = dist.get_rank() if dist.is_initialized() else 0
    loader = _Loader(Folder(filesystem, path), rank)
    layout = loader.layout()
    _require(state, layout, "")
    finishes = {
        key: loader.match(node, state.get(key), str(key), Within.STATE)
        for key, node in layout.items()
        if key in state or not _has_object(node)
    }
    loader.read(loader.targets)
    with torch.no_grad():
        state.update({key: finish() for key, finish in finishes.items()})


class _Loader:
    def __init__(self, folder: Folder, rank: int) -> None:
        self._folder, self._rank, self._reader = folder, rank, Reader(folder)
        if not folder.has(METADATA):
            raise FileNotFoundError(f"{folder.path} has no {METADATA}: it is not a checkpoint saved with state=")
        self._metadata = self._reader.read_metadata()
        self._reader.set_up_storage_reader(self._metadata, is_coordinator=True)
        self._stored = self._metadata.state_dict_metadata
        self.targets: dict[str, Any] = {}
        self._filled_from: dict[Hashable, str] = {}

    def layout(self) -> dict[Any, Node]:
        if LAYOUT not in self._stored:
            raise StateMismatchError(f"{self._folder.path} was not saved with state=; read it with dcp.load")
        name = self._own(LAYOUT)
        targets: dict[str, Any] = {name: None}
        self.read(targets)
        return dict(pickle.loads(targets[name]))

    def read(self, targets: dict[str, Any]) -> None:
        # dcp.load would do the same, but it raises a BaseException, which passes through ordinary handlers.
        planner = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner(targets, self._metadata)
        self._reader.read_data(planner.create_local_plan(), planner).wait()

    def match(self, node: Node, current: Any, where: str, within: Within) -> Finish:
        if access := accessors(current):
            return self._object(node, current, access, where)
        if node[0] == OBJECT:
            return self.match(node[1], current, where, within)
        if within != Within.OBJECT:
            _require_parts(current, node, where)
        if node[0] == TENSOR:
            return self._tensor(node, current, where, within)
        if node[0] == VALUE:
            finish = self._value(node)
        elif node[0] == DICT:
            finish = self._dict(node, current if isinstance(current, dict) else {}, where, within)
        else:
            finish = self._sequence(node, current if isinstance(current, list | tuple) else [], where, within)
        return (lambda: _refill(current, finish())) if within == Within.STATE else finish

    def _own(self, name: str) -> str:
        own = name_of(path_on_rank(name, self._rank))
        return own if own in self._stored else name

    def _value(self, node: Node) -> Finish:
        name = self._own(node[1])
        self.targets[name] = None
        return lambda: self.targets[name]

    def _tensor(self, node: Node, current: Any, where: str, within: Within) -> Finish:
        name, first_name = self._own(node[1]), node[2]
        shape, dtype = self._stored[name].size, self._stored[name].properties.dtype
        if is_tensor(current) and current.is_meta:
            raise StateMismatchError(f"{where!r} is on the meta device; give it memory first, with to_empty()")
        if not is_tensor(current) or (within == Within.OBJECT and current.shape != shape):
            target = torch.empty(shape, dtype=dtype, device="cpu")
        elif current.shape != shape:
            raise StateMismatchError(
                f"{where!r} has the shape {tuple(current.shape)}, but {tuple(shape)} in the checkpoint"
            )
        elif within == Within.OBJECT and current.dtype != dtype:
            target = torch.empty_like(current, dtype=dtype)
        elif self._filled_from.setdefault(identity(current), first_name) != first_name:
            # One tensor stands for two that had come apart by the time of the save.
            target = torch.empty_like(current)
        else:
            target = current
        self.targets[name] = target
        return lambda: target

    def _dict(self, node: Node, current: dict[Any, Any], where: str, within: Within) -> Finish:
        _, empty, children = node
        finishes = {key: self.match(item, current.get(key), f"{where}.{key}", within) for key, item in children.items()}

        def finish() -> Any:
            restored = copy.copy(empty)
            for key, each in finishes.items():
                restored[key] = each()
            return restored

        return finish

    def _sequence(self, node: Node, current: Any, where: str, within: Within) -> Finish:
        _, kind, children = node
        finishes = [
            self.match(item, current[at] if at < len(current) else None, f"{where}.{at}", within)
            for at, item in enumerate(children)
        ]
        make: Any = getattr(kind, "_make", kind)  # A named tuple takes an iterable only through _make.
        return lambda: make(each() for each in finishes)

    def _object(self, node: Node, current: Any, access: Accessors, where: str) -> Finish:
        if node[0] not in (OBJECT, DICT):
            raise StateMismatchError(f"{where!r} is a {type(current).__name__}, but not in the checkpoint")
        contents, shapes = node[1:] if node[0] == OBJECT else (node, None)
        places = access.get()
        is_module = isinstance(current, torch.nn.Module)
        if is_module and contents[0] == DICT and (extra := [key for key in contents[2] if key not in places]):
            raise StateMismatchError(f"the checkpoint has '{where}.{extra[0]}', which the module lacks")
        if isinstance(current, torch.optim.Optimizer) and shapes is not None:
            _require_shapes(current, shapes, where)
            places = {**places, "state": self._optimizer_places(current, places.get("state", {}), contents)}
        finish_contents = self.match(contents, places, where, Within.MODULE if is_module else Within.OBJECT)

        def finish() -> Any:
            access.set(finish_contents())
            return current

        return finish

    def _optimizer_places(self, optimizer: torch.optim.Optimizer, existing: dict[int, Any], contents: Node) -> Any:
        """A fresh optimizer has no tensors to read into. Those of a sharded parameter must be sharded as it is.

        DCP's ``get_optimizer_state_dict`` makes them by a step with zero gradients. That runs the optimizer's hooks,
        and gives a state to parameters that never had one.
        """
        saved = _children(_children(contents).get("state", (VALUE,)))
        places = {}
        for at, parameter in enumerate(parameters(optimizer)):
            places[at] = dict(existing.get(at, {}))
            for key, node in _children(saved.get(at, (VALUE,))).items():
                if isinstance(parameter, DTensor) and node[0] == TENSOR and key not in places[at]:
                    stored = self._stored[self._own(node[1])]
                    if stored.size == parameter.shape:
                        places[at][key] = torch.empty_like(parameter, dtype=stored.properties.dtype)
        return places


def _children(node: Node) -> dict[Any, Node]:
    if node[0] == SEQUENCE:
        return dict(enumerate(node[2]))
    return node[2] if node[0] == DICT else {}


def _has_object(node: Node) -> bool:
    return node[0] == OBJECT or any(map(_has_object, _children(node).values()))


def _require(keys: Iterable[Any], stored: dict[Any, Node], prefix: str) -> None:
    if missing := [f"'{prefix}{key}'" for key in keys if key not in stored]:
        more = f" and {len(missing) - 5} more" if len(missing) > 5 else ""
        raise StateMismatchError(f"the checkpoint lacks {', '.join(missing[:5])}{more}")


def _require_parts(current: Any, node: Node, where: str) -> None:
    """Plain values may come and go, and a list of tensors may shrink. Nothing else may be left unrestored."""
    if isinstance(current, dict):
        keys = [key for key, item in current.items() if holds(item, is_tensor, is_object)]
        _require(keys, _children(node), f"{where}.")
    elif isinstance(current, list | tuple):
        _require([at for at, item in enumerate(current) if holds(item, is_object)], _children(node), f"{where}.")


def _require_shapes(optimizer: torch.optim.Optimizer, saved: list[tuple[int, ...]], where: str) -> None:
    shapes = [tuple(parameter.shape) for parameter in parameters(optimizer)]
    if len(shapes) != len(saved):
        raise StateMismatchError(f"{where!r} has {len(shapes)} parameters, but {len(saved)} in the checkpoint")
    for at, (shape, stored) in enumerate(zip(shapes, saved, strict=True)):
        if shape != stored:
            raise StateMismatchError(
                f"parameter {at} of {where!r} has the shape {shape}, but {stored} in the checkpoint"
            )


def _refill(current: Any, restored: Any) -> Any:
    """The loop may hold a dict or list of the state under a name of its own."""
    if type(current) is not type(restored) or not isinstance(current, dict | list | set):
        return restored
    current.clear()
    if isinstance(current, list):
        current.extend(restored)
    else:
        current.update(restored)
    return current
