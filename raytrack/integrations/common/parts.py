"""Names for the objects around a trainer, under which ``randomness`` and ``epoch_settings`` save their attributes."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from raytrack.integrations.common.classes import comes_from
from raytrack.state.objects import SCALARS, plain_name

Address = tuple[str, str]  # An object's name, and its attribute's. Checkpoints hold these, so it stays a tuple.
FindObjects = Callable[[], dict[str, Any]]  # Returns objects by name.


def parts_of(trainer: Any, model: torch.nn.Module, callbacks: list[Any]) -> dict[str, Any]:
    """Name the trainer, the user's callbacks, and the model's modules and parameters.

    The names hold in another process, however the model is wrapped and whatever the order of the callbacks.
    """
    parts = {}
    for name, part in [*model.named_modules(), *model.named_parameters()]:
        parts[f"model.{plain_name(name)}".rstrip(".")] = part
    parts["trainer"] = trainer
    counts = Counter[str]()
    for callback in callbacks:
        if not comes_from(callback, "raytrack."):
            class_name = type(callback).__name__
            counts[class_name] += 1
            parts[f"{class_name}{counts[class_name]}"] = callback
    return parts


def is_plain(value: object) -> bool:
    """Whether it is a scalar, or a short tuple of plain values."""
    if type(value) is tuple:
        return len(value) < 16 and all(map(is_plain, value))
    return type(value) in SCALARS or isinstance(value, np.number)
