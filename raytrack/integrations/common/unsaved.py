"""What training depends on and no trainer saves: random generators, counters in the data, and what epoch hooks set."""

import copy
import inspect
import random
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from raytrack._log import Once
from raytrack.state.objects import SCALARS, accessors, plain_name

Key = tuple[str, str]  # An object's name, and its attribute's.
Named = Callable[[], dict[str, Any]]
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_LINKS = (
    *("base_dataloader", "dataset", "datasets", "sampler", "batch_sampler"),
    *("collate_fn", "data_collator", "collator", "transform", "transforms"),
    *("_format_kwargs", "_ex_iterable", "ex_iterable", "function"),  # Of Hugging Face's datasets.
)
PERSISTENT_WORKERS = (
    "A resumed trial will differ from one that ran through if loading its data draws random numbers, as persistent "
    "workers keep a random state that no checkpoint has."
)


def _holders(name: str, value: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """A data loader, its dataset, its sampler and so on, each as itself or as a dict of the names that it uses."""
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
        used = {key: value.__globals__.get(key) for key in value.__code__.co_names}
        for key, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # It has no value yet.
                used[key] = cell.cell_contents
        yield name, used
    elif hasattr(value, "__dict__") and not isinstance(value, type):
        yield name, value
        for key in _LINKS:
            many = key.endswith("s") and isinstance(vars(value).get(key), list | tuple)
            for at, part in enumerate(vars(value)[key] if many else [vars(value).get(key)]):
                yield from _holders(f"{name}.{key}{at}", part, seen)


class Randomness:
    """The process's generators, and the generators and counters of the objects that ``roots`` gives by name.

    Of the ``others``, such as a model's modules, it has only the generators.
    """

    def __init__(self, device: Callable[[], torch.device], roots: Named, others: Named) -> None:
        self._device, self._roots, self._others = device, roots, others
        self._spaces: dict[str, dict[str, Any]] = {}
        self._first: dict[Key, Any] = {}
        self._changed: set[Key] = set()
        self._outside: dict[str, Any] = {}

    def look(self) -> None:
        """Find those objects. A trainer may have new ones in each epoch."""
        seen: set[int] = set()
        holders = dict(each for name, root in self._roots().items() for each in _holders(name, root, seen))
        self._spaces = {name: one if isinstance(one, dict) else vars(one) for name, one in holders.items()}
        for name, one in self._others().items():
            if id(one) not in seen and any(type(value) in _GENERATORS for value in vars(one).values()):
                self._spaces[name] = one.__dict__
        for name, one in holders.items():
            # transformers' masking collator would make its generator at its first batch, in place of a restored one.
            if hasattr(type(one), "create_rng") and getattr(one, "seed", None) is not None and one.generator is None:
                one.create_rng()
            if not hasattr(type(one), "state_dict"):
                values = {**vars(type(one)), **self._spaces[name]}.items()
                self._first = {(name, key): value for key, value in values if type(value) in (int, float)} | self._first

    def get(self, counters: bool = True) -> dict[str, Any]:
        own = {}
        for name, space in self._spaces.items():
            for key, value in space.items():
                if type(value) in _GENERATORS:
                    own[name, key] = copy.deepcopy(value)
                # A number that has never changed is a setting, which a new config may replace.
                elif (
                    counters
                    and (name, key) in self._first
                    and _is_plain(value)
                    and ((name, key) in self._changed or self._first[name, key] != value)
                ):
                    self._changed.add((name, key))
                    own[name, key] = value
        state = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state(), "own": own}
        if (device := self._device()).type in ("cuda", "xpu", "mps"):
            state[device.type] = getattr(torch, device.type).get_rng_state(device)
        return state

    def set(self, state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["cpu"].cpu())
        if (device := self._device()).type != "cpu" and device.type in state:
            getattr(torch, device.type).set_rng_state(state[device.type].cpu(), device)
        for (name, key), value in state.get("own", {}).items():
            space: Any = self._spaces.get(name, {})
            if _is_plain(value) or type(space.get(key)) is not type(value):
                space[key] = copy.deepcopy(value)
            elif (own := accessors(space[key])) and (saved := accessors(value)):
                own.set(saved.get())
            else:
                space[key].set_state(value.get_state(legacy=False))

    def left_alone(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Call a validation so that training draws the same numbers with it and without it."""
        self.look()
        outer, self._outside = self._outside, self.get(counters=False)
        try:
            return function(*arguments, **options)
        finally:
            self.set(self._outside)
            self._outside = outer

    def of_training(self) -> dict[str, Any]:
        """As ``get``, but during a validation it has what training will go on with."""
        now = self.get()
        return now | self._outside | {"own": now["own"] | self._outside.get("own", {})}


class EpochSettings:
    """Plain attributes that hooks set as an epoch begins or ends. A resume runs none of the earlier hooks again."""

    def __init__(self, owners: Named) -> None:
        self._owners = owners
        self._touched: set[Key] = set()
        self._before: dict[Key, Any] = {}  # While a hook runs.
        self._once = Once()

    def watch(self, hook: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Call the hook, and note what it sets."""
        self._before = self._values()
        try:
            return hook(*arguments, **options)
        finally:
            self._compare()
            self._before = {}

    def _compare(self) -> dict[Key, Any]:
        now = self._values()
        if not self._before:
            return now
        # A flag that a hook sets as it builds something must stay unset, so that a resume builds that again.
        builders = {key[0] for key, value in now.items() if self._before.get(key) is None and not _is_plain(value)}
        for key, value in now.items():
            old = self._before.get(key)
            if isinstance(value, bool) and key[0] in builders and key[1] != "training":
                continue
            if _is_plain(value) and not (_is_plain(old) and old == value):
                self._touched.add(key)
            elif callable(value) and callable(old) and old is not value and not key[1].startswith("_"):
                self._once.warn(
                    key,
                    f"A resumed trial will differ from one that ran through, if it needs the {'.'.join(key)} "
                    "that an epoch's hook has set. No checkpoint holds it; set it at each step instead.",
                )
        return now

    def get(self) -> dict[Key, Any]:
        now = self._compare()  # A hook may save.
        return {key: now[key] for key in self._touched if key in now and _is_plain(now[key])}

    def set(self, values: dict[Key, Any]) -> None:
        self._touched |= values.keys()
        owners = self._owners()
        for (name, key), value in values.items():
            if isinstance(owner := owners.get(name), torch.Tensor):
                owner.requires_grad_(value)
            elif owner is not None:
                owner.__dict__[key] = value

    def _values(self) -> dict[Key, Any]:
        values: dict[Key, Any] = {}
        for name, owner in self._owners().items():
            own = {"requires_grad": owner.requires_grad} if isinstance(owner, torch.Tensor) else vars(owner)
            values |= {(name, key): value for key, value in own.items()}
        return values


def parts_of(trainer: Any, model: torch.nn.Module, callbacks: list[Any]) -> dict[str, Any]:
    """By names that hold in another process, however the model is wrapped and whatever the order of the callbacks."""
    parts = [*model.named_modules(), *model.named_parameters()]
    named = {f"model.{plain_name(name)}".rstrip("."): one for name, one in parts} | {"trainer": trainer}
    counts = Counter[str]()
    for one in callbacks:
        if not any(kind.__module__.startswith("raytrack.") for kind in type(one).__mro__):
            counts[title := type(one).__name__] += 1
            named[f"{title}{counts[title]}"] = one
    return named


def _is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return len(value) < 16 and all(map(_is_plain, value))
    return type(value) in SCALARS or isinstance(value, np.number)
