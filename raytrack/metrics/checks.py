"""Argument checks that name the argument."""

from numbers import Integral
from typing import Any


def whole_number(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r}")
    return int(value)


def sign_of(mode: str) -> int:
    """The factor that makes a larger score the better one."""
    if mode not in ("max", "min"):
        raise ValueError(f"mode must be 'max' or 'min', got {mode!r}")
    if mode == "max":
        return 1
    return -1
