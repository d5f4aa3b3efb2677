"""The checkpoints that a loop resumes from and reports."""

import os
from pathlib import Path
from typing import Any

from raytrack._log import Once
from raytrack.engine.rows import CHECKPOINT_NAME
from raytrack.session import destinations
from raytrack.session.attempt import Save

_ESTIMATOR = "raytrack_estimator"
_once = Once()
_stager: Any = None  # One for the process, so that a reused actor keeps its buffers.


def get_checkpoint() -> Any:
    """Ray's ``Checkpoint`` to resume from; ``None`` on a fresh start and outside Ray."""
    destination = destinations.current()
    return None if destination is None else destination.checkpoint()


def load_state(state: dict[str, Any]) -> bool:
    """Fill ``state`` and its objects, in place, from the checkpoint to resume from. Returns whether there was one.

    That checkpoint must have been saved by ``report(state=...)``, on any number of workers.

    Args:
        state: A dict with the same keys as the one that was saved.
    """
    _check_state(state)
    if (checkpoint := get_checkpoint()) is None:
        return False
    from raytrack.state import load

    load(state, checkpoint.filesystem, checkpoint.path, None if destinations.current().has_ranks else 0)
    return True


def stage(state: dict[str, Any]) -> Any:
    global _stager
    from raytrack.state import Stager

    _stager = _stager or Stager()
    return _stager.stage(state)


def check_arguments(checkpoint: Any, state: Any, move: Any) -> None:
    if state is not None:
        _check_state(state)
    if checkpoint is not None and state is not None:
        raise ValueError("give checkpoint or state, not both")
    if not isinstance(move, bool):
        raise TypeError(f"move must be True or False, got {move!r}")
    if move and state is not None:
        raise ValueError("move is for a checkpoint's folder; a state is always copied")


def _check_state(state: Any) -> None:
    if not isinstance(state, dict):
        raise TypeError(f"state must be a dict, as in {{'model': model, 'step': 3}}; got a {type(state).__name__}")


def check_movable(checkpoint: Any, destination: Any) -> None:
    if checkpoint.filesystem.type_name != "local":
        raise ValueError(f"move=True takes over a folder on local disk, and {checkpoint.path} is not on one")
    if not hasattr(destination, "folder"):
        raise ValueError(
            "move=True needs a Tune function or raytrack.as_trainable. A plain trainer's upload is not checked, so the "
            "only copy could be lost."
        )
    source, trial = Path(checkpoint.path).resolve(), destination.folder
    needed = [Path.cwd(), Path.home(), *([Path(trial.path).resolve()] if trial.is_local else [])]
    if inside := [path for path in needed if path.is_relative_to(source)]:
        raise ValueError(f"move=True would remove {source}, which holds {inside[0]}. Save into a folder of its own.")
    for one in (source, *source.parents):
        if CHECKPOINT_NAME.fullmatch(one.name) and (
            one.parent.parent == Path(trial.path).resolve().parent
            or any((one.parent / name).exists() for name in ("journal", "result.json"))
        ):
            raise ValueError(f"{source} is in a checkpoint that a sweep keeps, so move=True must not take it")


def as_checkpoint(checkpoint: Any) -> Any:
    if checkpoint is None or hasattr(checkpoint, "as_directory"):
        return checkpoint
    if not isinstance(checkpoint, str | os.PathLike) or not os.path.isdir(checkpoint):
        raise ValueError(f"checkpoint must be Ray's Checkpoint or a folder that exists, got {checkpoint!r:.120}")
    if destinations.current() is None:
        return checkpoint
    from raytrack._ray.context import local_checkpoint

    return local_checkpoint(os.path.abspath(checkpoint))


def store_estimator(save: Save, state: dict[str, Any]) -> None:
    """The estimator's state travels in the checkpoint's metadata, so every kind of restore finds it."""
    save.metadata = {_ESTIMATOR: state}
    try:
        if hasattr(save.checkpoint, "update_metadata"):
            save.checkpoint.update_metadata(save.metadata)
    except OSError as error:
        _once.warn("stow", f"The remaining-time estimate will start afresh after a restore: {error}")


def resumed_estimator() -> dict[str, Any] | None:
    resumed = get_checkpoint()
    return resumed.get_metadata().get(_ESTIMATOR) if resumed else None
