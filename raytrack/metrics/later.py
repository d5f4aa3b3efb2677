"""Copy reported tensors from a GPU without waiting for it. ``plain.py`` and ``reduce.py`` hold them as a ``Later``."""

from collections.abc import Callable
from typing import Any

import numpy as np

from raytrack.metrics.streams import current_stream

waited_for: set[str] = set()  # Kinds of device other than CUDA that a tensor was read from, which always waits.


def is_tensor(value: Any) -> bool:
    return hasattr(type(value), "detach") and hasattr(type(value), "numpy")


def whole(value: Any) -> Any:
    """A ``DTensor`` as a plain tensor. Unless it is replicated this is a collective, so every rank must get here."""
    if hasattr(type(value), "full_tensor"):
        return value.detach().full_tensor()
    return value


def on_gpu(value: Any) -> bool:
    return is_tensor(value) and getattr(value, "is_cuda", False)


class Later:
    """``function(*arguments)`` on the arguments as they are now, once their tensors have reached the host."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        devices: set[int] = set()
        self._function = function
        self._arguments = _copied(arguments, devices)
        self._events = [current_stream(index).record_event() for index in devices]

    def ready(self) -> bool:
        while self._events and self._events[-1].query():
            self._events.pop()
        return not self._events

    def value(self) -> Any:
        """Waits for the GPU unless it is ``ready``."""
        while self._events:
            self._events.pop().synchronize()
        return self._function(*self._arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return as_it_is, (self.value(),)


def now_or_later(function: Callable[..., Any], *arguments: Any) -> Any:
    """``function(*arguments)``, or a ``Later`` of it if that would wait for a GPU."""
    if _holds_gpu_tensor(arguments):
        return Later(function, *arguments)
    return function(*arguments)


def as_it_is(value: Any) -> Any:
    return value


def _holds_gpu_tensor(value: Any) -> bool:
    if not isinstance(value, list | tuple):
        return on_gpu(value)
    if set(map(type, value)) <= {int, float, bool, str}:  # A long list of numbers needs no call for each.
        return False
    return any(map(_holds_gpu_tensor, value))


def _copied(value: Any, devices: set[int]) -> Any:
    """Copy a value's tensors and arrays, and add to ``devices`` the GPUs whose copies are still under way."""
    if isinstance(value, list | tuple):
        items = [_copied(item, devices) for item in value]
        if isinstance(value, list):
            return items
        return tuple(items)
    value = whole(value)
    if on_gpu(value):
        devices.add(value.device.index)
        # torch gives this copy pinned memory from its cache, and queues it ahead of any later change to the tensor.
        return value.detach().to("cpu", non_blocking=True)
    if is_tensor(value):
        note_device(value)
        return value.detach().to("cpu", copy=True)
    if isinstance(value, np.ndarray):
        return value.copy()
    return value


def note_device(tensor: Any) -> None:
    device = getattr(tensor, "device", None)
    kind = getattr(device, "type", "cpu")
    if kind not in ("cpu", "cuda"):
        waited_for.add(kind)
