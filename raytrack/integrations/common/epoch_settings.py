"""What a user's hooks set as an epoch begins or ends, such as a layer that is unfrozen.

A resume runs none of the earlier hooks again, so ``huggingface/place.py`` and ``lightning/fit_loop.py`` save these.
"""

from collections.abc import Callable
from typing import Any

import torch

from raytrack._log import Once
from raytrack.integrations.common.parts import Address, FindObjects, is_plain


class EpochSettings:
    """Notes which plain attributes of the ``owners`` a hook changes, and reads and restores those."""

    def __init__(self, owners: FindObjects) -> None:
        self._owners = owners
        self._changed: set[Address] = set()
        self._before_hook: dict[Address, Any] = {}  # Empty unless one is running.
        self._once = Once()

    def watch(self, hook: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Call the hook, and note what it sets."""
        self._before_hook = self._values()
        try:
            return hook(*arguments, **options)
        finally:
            self._note_changes(self._values())
            self._before_hook = {}

    def get(self) -> dict[Address, Any]:
        now = self._values()
        self._note_changes(now)  # The hook that is running may be the one that saves.
        return {address: now[address] for address in self._changed if address in now and is_plain(now[address])}

    def set(self, values: dict[Address, Any]) -> None:
        self._changed |= values.keys()
        owners = self._owners()
        for (name, attribute), value in values.items():
            owner = owners.get(name)
            if isinstance(owner, torch.Tensor):
                owner.requires_grad_(value)
            elif owner is not None:
                owner.__dict__[attribute] = value

    def _note_changes(self, now: dict[Address, Any]) -> None:
        if not self._before_hook:
            return
        builders = self._owners_that_gained_an_object(now)
        for address, value in now.items():
            name, attribute = address
            old = self._before_hook.get(address)
            # A flag that a hook sets as it builds something must stay unset, so that a resume builds that again.
            if isinstance(value, bool) and name in builders and attribute != "training":
                continue
            if _is_new_plain_value(old, value):
                self._changed.add(address)
            elif _is_swapped_function(old, value) and not attribute.startswith("_"):
                self._once.warn(
                    address,
                    f"A resumed trial will differ from one that ran through, if it needs the {name}.{attribute} "
                    "that an epoch's hook has set. No checkpoint holds it; set it at each step instead.",
                )

    def _owners_that_gained_an_object(self, now: dict[Address, Any]) -> frozenset[str]:
        return frozenset(
            name
            for (name, attribute), value in now.items()
            if self._before_hook.get((name, attribute)) is None and not is_plain(value)
        )

    def _values(self) -> dict[Address, Any]:
        values: dict[Address, Any] = {}
        for name, owner in self._owners().items():
            if isinstance(owner, torch.Tensor):
                values[name, "requires_grad"] = owner.requires_grad
                continue
            for attribute, value in vars(owner).items():
                values[name, attribute] = value
        return values


def _is_new_plain_value(old: object, new: object) -> bool:
    if not is_plain(new):
        return False
    return not is_plain(old) or old != new


def _is_swapped_function(old: object, new: object) -> bool:
    return callable(new) and callable(old) and old is not new
