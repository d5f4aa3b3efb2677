"""The checkpoints that a loop resumes from and reports."""

import os
from typing import Any

from raytrack._log import Once
from raytrack.session import destinations

_ESTIMATOR = "raytrack_estimator"
_once = Once()


def get_checkpoint() -> Any:
    """Ray's ``Checkpoint`` to resume from; ``None`` on a fresh start and outside Ray."""
    destination = destinations.current()
    return None if destination is None else destination.checkpoint()


def as_checkpoint(checkpoint: Any) -> Any:
    if checkpoint is None or hasattr(checkpoint, "as_directory"):
        return checkpoint
    if not isinstance(checkpoint, str | os.PathLike) or not os.path.isdir(checkpoint):
        raise ValueError(f"checkpoint must be Ray's Checkpoint or a folder that exists, got {checkpoint!r:.120}")
    if destinations.current() is None:
        return checkpoint
    from raytrack._ray.context import local_checkpoint

    return local_checkpoint(os.path.abspath(checkpoint))


def store_estimator(checkpoint: Any, state: dict[str, Any]) -> None:
    """The estimator's state travels in the checkpoint's metadata, so every kind of restore finds it."""
    try:
        checkpoint.update_metadata({_ESTIMATOR: state})
    except OSError as error:
        _once.warn("stow", f"The remaining-time estimate will start afresh after a restore: {error}")


def resumed_estimator() -> dict[str, Any] | None:
    resumed = get_checkpoint()
    return resumed.get_metadata().get(_ESTIMATOR) if resumed else None
