"""Turn what a training loop reports into values that Ray can carry."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from raytrack.metrics.later import Later, as_it_is, is_tensor, note_device, on_gpu, whole
from raytrack.metrics.limits import Allowance, ReportError

_AS_THEY_ARE = frozenset({float, int, bool, type(None)})


def to_numpy(value: Any) -> np.ndarray:
    """An array from a list, an array, or a tensor on any device."""
    if not is_tensor(value):
        return np.asarray(value)
    note_device(value)
    value = whole(value).detach().cpu()
    if value.is_floating_point() and value.element_size() < 4:  # numpy has no bfloat16 or float8.
        value = value.float()
    return value.numpy()


def plain(metrics: Mapping[str, Any], pending: list[Later] | None = None) -> dict[str, Any]:
    """A copy of ``metrics`` with Python numbers in place of tensors and numpy values.

    An array of no dimensions becomes a number, and one of up to two a list. Larger ones are
    images or videos, and stay arrays. Objects of other types pass through. Masked values become ``None``,
    or NaN in an array.

    With ``pending``, nothing waits for a GPU. A value that would is left as a ``Later`` and added to that list,
    and a second call on the result, without ``pending``, finishes the work.
    """
    if not isinstance(metrics, Mapping):
        raise TypeError(f"metrics must be a dict, got {type(metrics).__name__}")
    for key in metrics:
        if not isinstance(key, str):
            raise ReportError(f"has the key {key!r}; top-level keys must be strings")
    return _plain(metrics, 1, Allowance(), pending)


def _plain(value: Any, depth: int, allowance: Allowance, pending: list[Later] | None) -> Any:
    if type(value) in _AS_THEY_ARE:
        return value
    if pending is not None and on_gpu(value):
        _charge(value, value.numel(), depth, allowance)
        value = Later(as_it_is, value)
    if isinstance(value, Later):
        if pending is None:
            return _plain(_arrived(value), depth, allowance, None)
        pending.append(value)
        return value
    if isinstance(value, np.generic | np.ndarray) or is_tensor(value):
        if not np.ma.isMaskedArray(value):
            value = to_numpy(value)
        return _plain_array(value, depth, allowance, pending)
    if isinstance(value, str | bytes):
        allowance.spend(len(value))
    elif isinstance(value, Mapping):
        allowance.enter(len(value), depth)
        return {_plain_key(key): _child(key, item, depth, allowance, pending) for key, item in value.items()}
    elif isinstance(value, list | tuple):
        allowance.enter(len(value), depth)
        items = [_child(index, item, depth, allowance, pending) for index, item in enumerate(value)]
        if isinstance(value, list):
            return items
        return tuple(items)
    return value


def _child(key: Any, value: Any, depth: int, allowance: Allowance, pending: list[Later] | None) -> Any:
    try:
        return _plain(value, depth + 1, allowance, pending)
    except ReportError as error:
        error.path.insert(0, key)
        raise


def _arrived(value: Later) -> Any:
    try:
        return value.value()
    except ValueError as error:
        raise ReportError(f"is not valid: {error}") from error


def _plain_array(array: Any, depth: int, allowance: Allowance, pending: list[Later] | None) -> Any:
    _charge(array, array.size, depth, allowance)
    if array.ndim > 2:
        if np.ma.is_masked(array):
            return array.astype(float).filled(np.nan)
        return np.array(array)  # A copy, as the loop may change its array while the report is held back.
    if array.dtype == object:
        return _plain(array.tolist(), depth + 1, allowance, pending)
    return array.tolist()


def _charge(array: Any, size: int, depth: int, allowance: Allowance) -> None:
    """Count an array against the limits: by its bytes if it stays an array, else by its values."""
    if array.ndim > 2:
        allowance.spend(array.nbytes)
    else:
        allowance.enter(size, depth)


def _plain_key(key: Any) -> Any:
    if isinstance(key, np.generic):
        key = key.item()
    if not isinstance(key, str | int | float | None):
        raise ReportError(f"has the key {key!r}; keys must be strings or numbers")
    return key
