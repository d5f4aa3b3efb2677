"""Where a trainer has no hook, one of its methods is wrapped: on that one object, and only during ``fit``."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any


def wrap(undo: ExitStack, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """``wrapper`` is given the method, and then its arguments."""
    own = vars(owner)
    undo.callback(own.__setitem__, name, own[name]) if name in own else undo.callback(own.pop, name)
    own[name] = partial(wrapper, getattr(owner, name))
