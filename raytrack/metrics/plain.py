"""Turn what a training loop reports into values that Ray can carry."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from raytrack.metrics.limits import Allowance, ReportError

_AS_THEY_ARE = frozenset({float, int, bool, type(None)})


def is_tensor(value: Any) -> bool:
    return hasattr(type(value), "detach") and hasattr(type(value), "numpy")


def to_numpy(value: Any) -> np.ndarray:
    """An array from a list, an array, or a tensor on any device."""
    if not is_tensor(value):
        return np.asarray(value)
    value = value.detach().cpu()
    # numpy has no bfloat16 or float8.
    return (value.float() if value.is_floating_point() and value.element_size() < 4 else value).numpy()


def plain(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of ``metrics`` with Python numbers in place of tensors and numpy values.

    An array of no dimensions becomes a number, and one of up to two a list. Larger ones are
    images or videos, and stay arrays. Objects of other types pass through.
    """
    if not isinstance(metrics, Mapping):
        raise TypeError(f"metrics must be a dict, got {type(metrics).__name__}")
    for key in metrics:
        if not isinstance(key, str):
            raise ReportError(f"has the key {key!r}; top-level keys must be strings")
    return _plain(metrics, 1, Allowance())


def _plain(value: Any, depth: int, allowance: Allowance) -> Any:
    if type(value) in _AS_THEY_ARE:
        return value
    if isinstance(value, np.generic | np.ndarray) or is_tensor(value):
        return _plain_array(to_numpy(value), depth, allowance)
    if isinstance(value, str | bytes):
        allowance.spend(len(value))
    elif isinstance(value, Mapping):
        allowance.enter(len(value), depth)
        return {_plain_key(key): _child(key, item, depth, allowance) for key, item in value.items()}
    elif isinstance(value, list | tuple):
        allowance.enter(len(value), depth)
        items = [_child(index, item, depth, allowance) for index, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    return value


def _child(key: Any, value: Any, depth: int, allowance: Allowance) -> Any:
    try:
        return _plain(value, depth + 1, allowance)
    except ReportError as error:
        error.path.insert(0, key)
        raise


def _plain_array(array: np.ndarray, depth: int, allowance: Allowance) -> Any:
    if array.ndim > 2:
        allowance.spend(array.nbytes)
        return array
    allowance.enter(array.size, depth)
    values = array.tolist()
    return _plain(values, depth + 1, allowance) if array.dtype == object else values


def _plain_key(key: Any) -> Any:
    key = key.item() if isinstance(key, np.generic) else key
    if not isinstance(key, str | int | float | None):
        raise ReportError(f"has the key {key!r}; keys must be strings or numbers")
    return key
