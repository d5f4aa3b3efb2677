"""Fill a state from a checkpoint, for ``session.load_state``.

The stored layout is first walked beside the state. That finds every mismatch, and a place for every tensor, while
nothing has changed. Then DCP reads into those places, and last the objects and containers are given their contents.
What they then hold is compared with the fingerprint that was saved.
"""

import copy
import pickle
import re
from collections.abc import Callable, Iterable
from enum import Enum
from typing import Any

import torch
import torch.distributed as dist
from pyarrow.fs import FileSystem
from torch.distributed.checkpoint import DefaultLoadPlanner
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy

from raytrack.state import fingerprints, hyperparameters, precision
from raytrack.state.layout import (
    DICT,
    LAYOUT,
    NOTES,
    OBJECT,
    SEQUENCE,
    TENSOR,
    VALUE,
    Node,
    checked,
    name_of,
    objects_in,
    path_on_rank,
)
from raytrack.state.objects import (
    Accessors,
    StateMismatchError,
    accessors,
    holds,
    is_object,
    is_tensor,
    is_writable,
    parameters,
    plain_name,
    shapes,
)
from raytrack.state.streams import METADATA, Reader
from raytrack.state.values import Owners, refill
from raytrack.store.folder import Folder

# Gives a part of the state its restored value, once the checkpoint has been read.
Finish = Callable[[], Any]


class Within(Enum):
    """What a value is part of, which decides how strictly it must match the checkpoint."""

    STATE = "state"  # Tensors must fit, and all that is mutable is refilled in place.
    MODULE = "module"  # Tensors must fit.
    OBJECT = "object"  # Its load_state_dict is the judge: a fresh optimizer or buffer has little of what it will have.


def note_config(state: dict[str, Any]) -> None:
    """Remember the optimizers' settings as the loop starts, so that a resume can tell a new config from a schedule."""
    for owner in checked(objects_in(state)).values():
        if isinstance(owner, torch.optim.Optimizer):
            hyperparameters.note(owner)


def load(state: dict[str, Any], filesystem: FileSystem, path: str, rank: int | None = None) -> None:
    """Fill the state and its objects in place. Keys that only the checkpoint has are added, unless they hold objects.

    Where the saving ranks had different values, each rank gets its own back, and a new rank gets rank 0's. ``rank``
    defaults to that of ``torch.distributed``.
    """
    if rank is None:
        rank = 0
        if dist.is_initialized():
            rank = dist.get_rank()
    loader = _Loader(Folder(filesystem, path), rank)
    layout = loader.layout()
    _require(state, layout, "")
    finishes = {}
    for key, node in layout.items():
        if key in state or not _has_object(node):
            finishes[key] = loader.match(node, state.get(key), str(key), Within.STATE)
    loader.read_all()
    with torch.no_grad():
        restored = {key: finish() for key, finish in finishes.items()}
        refill(state, restored, loader.owners, loader.ready)
    objects = objects_in(state)
    fingerprint = loader.notes["fingerprint"]
    owners = {name: owner for name, owner in checked(objects).items() if name in fingerprint}
    of_all_ranks = [notes["fingerprint"] for notes in loader.all_notes.values()]
    fingerprints.require_same(fingerprints.differences(owners, fingerprint, of_all_ranks), path)
    for name, owner in owners.items():
        if isinstance(owner, torch.optim.Optimizer):
            hyperparameters.follow_config(owner, loader.notes["configured"][name], objects.values())


class _Loader:
    """One rank's load. ``match`` plans it, ``read_all`` reads it, and then each ``Finish`` gives its value."""

    def __init__(self, folder: Folder, rank: int) -> None:
        self._folder = folder
        self._rank = rank
        self._reader = Reader(folder)
        if not folder.has(METADATA):
            raise FileNotFoundError(f"{folder.path} has no {METADATA}: it is not a checkpoint saved with state=")
        self._metadata = self._reader.read_metadata()
        self._reader.set_up_storage_reader(self._metadata, is_coordinator=True)
        self._stored = self._metadata.state_dict_metadata
        self._targets: dict[str, Any] = {}  # What DCP reads into, by stored name.
        # Each of these chooses one tensor's target. They run only once the whole state has matched.
        self._places: dict[Within, list[Callable[[], None]]] = {within: [] for within in Within}
        self._resizable: set[str] = set()  # The parts of modules to which their own code may give another shape.
        self.ready: list[Any] = []  # The tensors, arrays and objects that need no further copy.
        names = [name for name in self._stored if re.fullmatch(rf"(_raytrack\.rank\d+\.)?{NOTES}", name)]
        self.all_notes = self._unpickled(names)
        self.notes = self.all_notes.get(self._stored_name(NOTES), {"shared": {}, "fingerprint": {}})
        self.owners = Owners(self.notes["shared"])

    def layout(self) -> dict[Any, Node]:
        if LAYOUT not in self._stored:
            raise StateMismatchError(f"{self._folder.path} was not saved with state=; read it with dcp.load")
        name = self._stored_name(LAYOUT)
        return dict(self._unpickled([name])[name])

    def read_all(self) -> None:
        # A module has the first claim to its weights, which a fresh "best so far" may share.
        for within in (Within.MODULE, Within.OBJECT, Within.STATE):
            for place in self._places[within]:
                place()
        # The reader's threads copy on other streams than the one that may still be filling these tensors.
        for device in {target.device for target in self._targets.values() if is_tensor(target) and target.is_cuda}:
            torch.cuda.current_stream(device).synchronize()
        self._read(self._targets)

    def _unpickled(self, names: list[str]) -> dict[str, Any]:
        targets: dict[str, Any] = dict.fromkeys(names)
        self._read(targets)
        return {name: pickle.loads(data) for name, data in targets.items()}

    def _read(self, targets: dict[str, Any]) -> None:
        # dcp.load would do the same, but it raises a BaseException, which passes through ordinary handlers.
        planner = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner(targets, self._metadata)
        self._reader.read_data(planner.create_local_plan(), planner).wait()

    def match(self, node: Node, current: Any, where: str, within: Within) -> Finish:
        """Check the state's ``current`` value against its stored node, and plan its load. It changes nothing."""
        if where in self._resizable:
            within = Within.OBJECT
        if access := accessors(current):
            return self._object(node, current, access, where)
        if node[0] == OBJECT:
            return self.match(node[1], current, where, within)
        if within != Within.OBJECT:
            _require_parts(current, node, where)
        if node[0] == TENSOR:
            return self._tensor(node, current, where, within)
        if node[0] == VALUE:
            return self._value(node)
        if node[0] == DICT:
            return self._dict(node, current, where, within)
        return self._sequence(node, current, where, within)

    def _stored_name(self, name: str) -> str:
        """Return the name of this rank's version of an entry, or of rank 0's if it has none."""
        on_rank = name_of(path_on_rank(name, self._rank))
        if on_rank in self._stored:
            return on_rank
        return name

    def _value(self, node: Node) -> Finish:
        name = self._stored_name(node[1])
        self._targets[name] = None
        if len(node) == 2:
            return lambda: self._targets[name]
        buffers = [self._tensor(array, None, name, Within.OBJECT) for array in node[2]]
        return lambda: pickle.loads(self._targets[name], buffers=[finish().numpy() for finish in buffers])

    def _tensor(self, node: Node, current: Any, where: str, within: Within) -> Finish:
        name = self._stored_name(node[1])
        shape = self._stored[name].size
        if is_tensor(current) and current.is_meta:
            raise StateMismatchError(f"{where!r} is on the meta device; give it memory first, with to_empty()")
        if is_tensor(current) and current.shape != shape and within != Within.OBJECT:
            raise StateMismatchError(
                f"{where!r} has the shape {tuple(current.shape)}, but {tuple(shape)} in the checkpoint"
            )
        if is_tensor(current) and current.shape == shape:
            return self._tensor_in_place(node, current, name, within)

        device = "cpu"
        was_on_gpu = node[3:] == ("cuda",)
        if is_tensor(current):
            device = current.device
        elif was_on_gpu and within != Within.MODULE and torch.cuda.is_available():
            device = "cuda"
        self._targets[name] = torch.empty(shape, dtype=self._stored[name].properties.dtype, device=device)
        self.ready.append(self._targets[name])
        return lambda: self._targets[name]

    def _tensor_in_place(self, node: Node, current: torch.Tensor, name: str, within: Within) -> Finish:
        """Plan to read into the state's own tensor, or beside it if that cannot take the values."""
        _, saved_name, first_name, *_ = node
        dtype = self._stored[name].properties.dtype
        # Weights may go on in another precision. Anything else gets the type that it was saved in.
        is_weight = within == Within.MODULE or (within == Within.STATE and current.requires_grad)
        takes_dtype = current.dtype == dtype or (is_weight and torch.can_cast(dtype, current.dtype))
        is_ours = False

        def place() -> None:
            nonlocal is_ours
            is_ours = is_writable(current) and self.owners.claim(current, saved_name, first_name)
            if is_ours and takes_dtype:
                self._targets[name] = current
            else:
                self._targets[name] = torch.empty_like(current, dtype=dtype)
            self.ready += [current, self._targets[name]]

        def finish() -> Any:
            if is_ours and not takes_dtype and within == Within.STATE and type(current) is not DTensor:
                current.data = self._targets[name]
                return current
            return self._targets[name]

        self._places[within].append(place)
        return finish

    def _dict(self, node: Node, current: Any, where: str, within: Within) -> Finish:
        if not isinstance(current, dict):
            current = {}
        _, empty, children = node
        finishes = {key: self.match(item, current.get(key), f"{where}.{key}", within) for key, item in children.items()}

        def finish() -> Any:
            restored = copy.copy(empty)
            for key, finish_item in finishes.items():
                restored[key] = finish_item()
            return restored

        return finish

    def _sequence(self, node: Node, current: Any, where: str, within: Within) -> Finish:
        _, kind, children = node
        items = {}
        if isinstance(current, list | tuple):
            items = dict(enumerate(current))
        finishes = []
        for index, child in enumerate(children):
            finishes.append(self.match(child, items.get(index), f"{where}.{index}", within))
        make: Any = getattr(kind, "_make", kind)  # A named tuple takes an iterable only through _make.
        return lambda: make(finish() for finish in finishes)

    def _object(self, node: Node, current: Any, access: Accessors, where: str) -> Finish:
        if node[0] not in (OBJECT, DICT):
            raise StateMismatchError(f"{where!r} is a {type(current).__name__}, but not in the checkpoint")
        contents = node
        saved_shapes = None
        if node[0] == OBJECT:
            _, contents, saved_shapes = node
        places = access.get()
        is_module = isinstance(current, torch.nn.Module)
        if is_module and contents[0] == DICT:
            contents = _under_own_names(contents, places, where)
        if isinstance(current, torch.optim.Optimizer) and saved_shapes is not None:
            _require_shapes(current, saved_shapes, where)
            places = {**places, "state": self._optimizer_places(current, places.get("state", {}), contents)}
        if is_module and isinstance(places, dict):
            self._resizable.update(f"{where}.{key}" for key in _resizable_keys(current, places))
        within = Within.OBJECT
        if is_module:
            within = Within.MODULE
        finish_contents = self.match(contents, places, where, within)
        self.ready.append(current)

        def finish() -> Any:
            saved = finish_contents()
            if is_module:
                _widen_buffers(current, saved)
            access.set(saved)
            if isinstance(current, torch.optim.Optimizer):
                precision.undo_casts(current, saved, self.notes["fingerprint"].get(where, {}))
            return current

        return finish

    def _optimizer_places(self, optimizer: torch.optim.Optimizer, existing: dict[int, Any], contents: Node) -> Any:
        """Make the tensors to read into, which a fresh optimizer lacks. Each is sharded as its parameter is.

        DCP's ``get_optimizer_state_dict`` makes them by a step with zero gradients. That runs the optimizer's hooks,
        and gives a state to parameters that never had one.
        """
        saved = _children(_children(contents).get("state", (VALUE,)))
        places = {}
        for index, parameter in enumerate(parameters(optimizer)):
            places[index] = dict(existing.get(index, {}))
            for key, node in _children(saved.get(index, (VALUE,))).items():
                if not is_tensor(parameter) or node[0] != TENSOR or key in places[index]:
                    continue
                stored = self._stored[self._stored_name(node[1])]
                is_step_count = key == "step" and parameter.ndim == 0  # It has a scalar parameter's shape by chance.
                if stored.size == parameter.shape and not is_step_count:
                    places[index][key] = torch.empty_like(parameter, dtype=stored.properties.dtype)
        return places


def _under_own_names(contents: Node, places: dict[str, Any], where: str) -> Node:
    """Rename a module's saved weights to the names that it has now.

    Parts of a model may have been compiled or wrapped at the save and not now, or the other way round.
    """
    _, empty, saved = contents
    unmatched = {plain_name(key): key for key in places if key not in saved}
    renamed = {}
    for key, node in saved.items():
        if key in places:
            renamed[key] = node
        elif plain_name(key) in unmatched:
            renamed[unmatched.pop(plain_name(key))] = node
        else:
            raise StateMismatchError(f"the checkpoint has '{where}.{key}', which the module lacks")
    return DICT, empty, renamed


def _resizable_keys(module: torch.nn.Module, state: dict[str, Any]) -> list[str]:
    """Find the keys that ``load_state_dict`` can give another shape: extra state, and buffers that a module grows."""
    growing: set[str] = set()
    for prefix, part in module.named_modules():
        has_loader = type(part)._load_from_state_dict is not torch.nn.Module._load_from_state_dict
        if has_loader or part._load_state_dict_pre_hooks:
            buffers = part.named_buffers(prefix, recurse=False)
            growing.update(plain_name(name) for name, buffer in buffers if not is_lazy(buffer) and not buffer.numel())
    keys = map(str, state)
    return [key for key in keys if key.endswith("_extra_state") or plain_name(key) in growing]


def _widen_buffers(module: torch.nn.Module, saved: dict[str, Any]) -> None:
    """Give each buffer a type that can hold its saved value. One that starts as ``tensor(0)`` would cut 0.73 to 0."""
    types = {plain_name(key): value.dtype for key, value in saved.items() if is_tensor(value)}
    for key, buffer in module.named_buffers():
        dtype = types.get(plain_name(key), buffer.dtype)
        if not torch.can_cast(dtype, buffer.dtype):
            buffer.data = buffer.to(dtype)


def _children(node: Node) -> dict[Any, Node]:
    if node[0] == SEQUENCE:
        return dict(enumerate(node[2]))
    if node[0] == DICT:
        return node[2]
    return {}


def _has_object(node: Node) -> bool:
    return node[0] == OBJECT or any(map(_has_object, _children(node).values()))


def _require(keys: Iterable[Any], stored: dict[Any, Node], prefix: str) -> None:
    missing = [f"{prefix}{key}" for key in keys if key not in stored]
    if missing:
        raise StateMismatchError(f"the checkpoint lacks {fingerprints.listed(missing)}")


def _require_parts(current: Any, node: Node, where: str) -> None:
    """Raise if a part would be left unrestored. Plain values may come and go, and a list of tensors may shrink."""
    if node[0] == VALUE and isinstance(current, list | tuple) and type(current) not in (list, tuple):
        return  # A subclass is pickled whole.
    if isinstance(current, dict):
        keys = [key for key, item in current.items() if holds(item, is_tensor, is_object)]
        _require(keys, _children(node), f"{where}.")
    elif isinstance(current, list | tuple):
        indices = [index for index, item in enumerate(current) if holds(item, is_object)]
        _require(indices, _children(node), f"{where}.")


def _require_shapes(optimizer: torch.optim.Optimizer, saved: list[tuple[int, ...] | None], where: str) -> None:
    current = shapes(optimizer)
    if len(current) != len(saved):
        raise StateMismatchError(f"{where!r} has {len(current)} parameters, but {len(saved)} in the checkpoint")
    for index, (shape, stored) in enumerate(zip(current, saved, strict=True)):
        if shape != stored and None not in (shape, stored):
            raise StateMismatchError(
                f"parameter {index} of {where!r} has the shape {shape}, but {stored} in the checkpoint"
            )
