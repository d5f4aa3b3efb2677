"""Save and restore a state as one pickle, in a process that has not imported torch and would wait seconds for it.

The file holds a dict of three entries:

    values    the state's entries that are no objects, together
    objects   what each entry that is an object gives as its state, by its key
    shared    for each later name of some memory, its first
"""

import pickle
import sys
from collections.abc import Hashable, Iterator
from typing import Any

from pyarrow.fs import FileSystem

from raytrack.state import pickling
from raytrack.state.objects import StateMismatchError, accessors, has_state_dict, holds, is_object, is_tensor, memory
from raytrack.state.values import Owners, can_fill, is_mutable, refill, walk_state
from raytrack.store.folder import Folder
from raytrack.store.uploads import require_room_for

FILE = "state.pickle"


def can_save(state: dict[str, Any]) -> bool:
    """Say whether the state can do without torch. What needs a warning or is taken apart goes through ``Stager``."""
    if "torch" in sys.modules:
        return False
    for name, part in walk_state(state):
        if has_state_dict(part) and not (state.get(name) is part and hasattr(part, "load_state_dict")):
            return False
        if is_mutable(part) and not can_fill(part):
            return False
    return True


class Pickled:
    """A copy of a state. It is used as a ``Staged`` is, by a loop that has one rank."""

    not_finite = None

    def __init__(self, state: dict[str, Any]) -> None:
        values = {}
        objects = {}
        for key, value in state.items():
            access = accessors(value)
            if access:
                objects[key] = access.get()
            else:
                values[key] = value
        self._data = _checked_pickle(values, objects, _shared_names(values))

    def write(self, filesystem: FileSystem, path: str, rank: int, world: int, exchange: object) -> dict[str, int]:
        folder = Folder(filesystem, path)
        sizes = {FILE: len(self._data)}
        require_room_for(sizes, folder)
        folder.create()
        folder.write(FILE, self._data)
        return sizes

    def release(self) -> None:
        self._data = b""


def load(state: dict[str, Any], folder: Folder) -> None:
    """Fill the state and its objects in place. Keys that only the checkpoint has are added, unless they are objects."""
    saved = pickle.loads(folder.read(FILE))
    objects = {key: value for key, value in state.items() if is_object(value)}
    for key, value in state.items():
        if key not in saved["values"] and key not in saved["objects"]:
            raise StateMismatchError(f"the checkpoint lacks {key!r}")
        if key in objects and key not in saved["objects"]:
            raise StateMismatchError(f"{key!r} is a {type(value).__name__}, but not in the checkpoint")
        if key in saved["objects"] and key not in objects:
            saved["values"][key] = saved["objects"][key]
        if key not in objects:
            for name in _unrestored(value, saved["values"][key], str(key)):
                raise StateMismatchError(f"the checkpoint lacks {name!r}")
    refill(state, saved["values"], Owners(saved["shared"]), ready=[])
    for key, value in objects.items():
        access = accessors(value)
        assert access
        access.set(saved["objects"][key])


def _unrestored(live: Any, saved: Any, name: str) -> Iterator[str]:
    """Name the objects and tensors in nested containers that the saved value has nothing for."""
    if is_object(live) and type(saved) is not type(live):
        yield name
    saved_items = _items(saved)
    for key, item in _items(live).items():
        if key in saved_items:
            yield from _unrestored(item, saved_items[key], f"{name}.{key}")
        elif holds(item, is_tensor, is_object):
            yield f"{name}.{key}"


def _items(value: Any) -> dict[Any, Any]:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return value
    return {}


def _shared_names(values: dict[str, Any]) -> dict[str, str]:
    first_names: dict[Hashable, str] = {}
    shared = {}
    parts = list(walk_state(values))  # An id tells two things apart only while both are there.
    for name, part in parts:
        place = is_mutable(part) and memory(part)
        if place and first_names.setdefault(place, name) != name:
            shared[name] = first_names[place]
    return shared


def _checked_pickle(values: dict[str, Any], objects: dict[str, Any], shared: dict[str, str]) -> bytes:
    """Pickle the file's contents, and name the entry that would fail now or at a resume."""
    for key, value in (values | objects).items():
        buffers: list[pickle.PickleBuffer] = []  # Arrays are not copied for this.
        with pickling.dumping(repr(key)):
            data = pickle.dumps(value, 5, buffer_callback=buffers.append)
        with pickling.loading_again(repr(key)):
            pickle.loads(data, buffers=buffers)
    return pickle.dumps({"values": values, "objects": objects, "shared": shared}, 5)
