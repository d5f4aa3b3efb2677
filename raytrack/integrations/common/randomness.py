"""The random generators, and the counters in the data, that training depends on and no trainer saves.

``huggingface/place.py`` and ``lightning/fit_loop.py`` put them in each checkpoint, and shield them from validations.
"""

import copy
import inspect
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np
import torch

from raytrack.integrations.common.parts import Address, FindObjects, is_plain
from raytrack.state.objects import accessors

RandomState = dict[str, Any]  # Checkpoints hold it. Under "own" are the objects' generators and counters, by address.
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
# The attributes that lead from a data loader to the other objects that make its batches.
_LINKS = (
    *("base_dataloader", "dataset", "datasets", "sampler", "batch_sampler"),
    *("collate_fn", "data_collator", "collator", "transform", "transforms"),
    *("_format_kwargs", "_ex_iterable", "ex_iterable", "function"),  # Of Hugging Face's datasets.
)
PERSISTENT_WORKERS = (
    "A resumed trial will differ from one that ran through if loading its data draws random numbers, as persistent "
    "workers keep a random state that no checkpoint has."
)


class Randomness:
    """Reads and restores the process's generators, and those of the objects around a trainer.

    Args:
        device: Returns the device that is trained on.
        roots: Finds the objects that make the data. Their counters are kept too, as are those of what they lead to.
        others: Finds further objects, such as a model's modules. Only their generators are kept.
    """

    def __init__(self, device: Callable[[], torch.device], roots: FindObjects, others: FindObjects) -> None:
        self._device = device
        self._roots = roots
        self._others = others
        self._attributes: dict[str, dict[str, Any]] = {}  # Each object's live attributes, by the object's name.
        self._first_numbers: dict[Address, float] = {}
        self._counters: set[Address] = set()
        self._before_validation: RandomState = {}  # Empty unless one is running.

    def find_objects(self) -> None:
        """Look for the objects again. A trainer may have new ones in each epoch."""
        seen: set[int] = set()
        holders: dict[str, Any] = {}
        for name, root in self._roots().items():
            holders.update(_holders(name, root, seen))
        self._attributes = {name: _attributes_of(holder) for name, holder in holders.items()}
        for name, other in self._others().items():
            if id(other) not in seen and _has_generator(other):
                self._attributes[name] = other.__dict__
        for name, holder in holders.items():
            _make_lazy_generator(holder)
            if not hasattr(type(holder), "state_dict"):
                self._note_first_numbers(name, holder)

    def _note_first_numbers(self, name: str, holder: object) -> None:
        values = {**vars(type(holder)), **self._attributes[name]}
        for attribute, value in values.items():
            if type(value) in (int, float):
                self._first_numbers.setdefault((name, attribute), value)

    def get(self, counters: bool = True) -> RandomState:
        of_objects = {}
        for name, attributes in self._attributes.items():
            for attribute, value in attributes.items():
                address = (name, attribute)
                if type(value) in _GENERATORS:
                    of_objects[address] = copy.deepcopy(value)
                elif counters and address in self._first_numbers and self._is_counter(address, value):
                    self._counters.add(address)
                    of_objects[address] = value
        state = {
            "python": random.getstate(),
            "numpy": np.random.get_state(),
            "cpu": torch.get_rng_state(),
            "own": of_objects,
        }
        device = self._device()
        if device.type in ("cuda", "xpu", "mps"):
            state[device.type] = getattr(torch, device.type).get_rng_state(device)
        return state

    def _is_counter(self, address: Address, value: object) -> bool:
        """Whether the number has ever changed. If not, it is a setting, which a new config may replace."""
        if not is_plain(value):
            return False
        return address in self._counters or self._first_numbers[address] != value

    def set(self, state: RandomState) -> None:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["cpu"].cpu())
        device = self._device()
        if device.type != "cpu" and device.type in state:
            getattr(torch, device.type).set_rng_state(state[device.type].cpu(), device)
        for (name, attribute), saved in state.get("own", {}).items():
            attributes = self._attributes.get(name, {})
            if is_plain(saved) or type(attributes.get(attribute)) is not type(saved):
                attributes[attribute] = copy.deepcopy(saved)
            else:
                _restore_generator(attributes[attribute], saved)

    def left_alone(self, validate: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Call a validation so that training draws the same numbers with it and without it."""
        self.find_objects()
        before_outer_validation = self._before_validation
        self._before_validation = self.get(counters=False)
        try:
            return validate(*arguments, **options)
        finally:
            self.set(self._before_validation)
            self._before_validation = before_outer_validation

    def of_training(self) -> RandomState:
        """Return the state that training will go on with. Outside a validation, that is what ``get`` returns."""
        now = self.get()
        state = now | self._before_validation
        state["own"] = now["own"] | self._before_validation.get("own", {})
        return state


def _holders(name: str, value: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Yield by name a data loader, its dataset, its sampler and so on. A function comes as a dict of what it uses."""
    if value is None or id(value) in seen or isinstance(value, torch.Tensor):
        return
    seen.add(id(value))
    if isinstance(value, dict):
        yield from _holders(name, value.get("transform"), seen)
    elif inspect.ismethod(value):
        yield from _holders(name, value.__self__, seen)
    elif isinstance(value, partial):
        yield name, {**dict(enumerate(value.args)), **value.keywords}
        yield from _holders(f"{name}.func", value.func, seen)
    elif inspect.isfunction(value):
        yield name, _variables_of(value)
    elif hasattr(value, "__dict__") and not isinstance(value, type):
        yield name, value
        for link in _LINKS:
            for index, linked in enumerate(_follow(value, link)):
                yield from _holders(f"{name}.{link}{index}", linked, seen)


def _follow(holder: object, link: str) -> Sequence[Any]:
    linked = vars(holder).get(link)
    is_plural = link.endswith("s")
    if is_plural and isinstance(linked, list | tuple):
        return linked
    return [linked]


def _variables_of(function: FunctionType) -> dict[str, Any]:
    """Return the globals and the enclosed variables that a function uses."""
    variables = {name: function.__globals__.get(name) for name in function.__code__.co_names}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            variables[name] = cell.cell_contents
    return variables


def _attributes_of(holder: object) -> dict[str, Any]:
    if isinstance(holder, dict):
        return holder
    return vars(holder)


def _has_generator(holder: object) -> bool:
    return any(type(value) in _GENERATORS for value in vars(holder).values())


def _make_lazy_generator(holder: Any) -> None:
    """transformers' masking collator would make its generator at its first batch, in place of a restored one."""
    if hasattr(type(holder), "create_rng") and getattr(holder, "seed", None) is not None and holder.generator is None:
        holder.create_rng()


def _restore_generator(generator: Any, saved: Any) -> None:
    """Set its state in place, as other objects may hold the same generator."""
    target = accessors(generator)
    source = accessors(saved)
    if target and source:
        target.set(source.get())
    else:
        generator.set_state(saved.get_state(legacy=False))
