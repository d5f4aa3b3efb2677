"""Temporary changes to a trainer, for where it has no hook. Each is made to one object, and undone as ``fit`` ends."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any


def wrap(undo: ExitStack, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a method until ``undo`` closes. ``wrapper`` is given the method, and then its arguments."""
    attributes = vars(owner)
    if name in attributes:
        undo.callback(attributes.__setitem__, name, attributes[name])
    else:
        undo.callback(attributes.pop, name)
    attributes[name] = partial(wrapper, getattr(owner, name))


def override(undo: ExitStack, owner: object, name: str, value: object) -> None:
    """Set an attribute until ``undo`` closes."""
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
