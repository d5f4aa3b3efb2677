"""The checkpoints that a loop reports."""

import json
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from raytrack._log import Once
from raytrack._ranks import Ranks, gather
from raytrack.engine.manifests import METADATA, Files, damage
from raytrack.engine.rows import CHECKPOINT_NAME
from raytrack.store.folder import Folder

_ESTIMATOR = "raytrack_estimator"
_once = Once()


@dataclass
class Save:
    """This rank's part in a report's checkpoint: Ray's ``checkpoint``, or a ``state`` and then its ``staged`` copy."""

    checkpoint: Any = None
    move: bool = False
    is_state: bool = False
    scored_later: bool = False
    state: dict[str, Any] | None = None
    staged: Any = None
    metadata: dict[str, Any] | None = None
    seconds: float = 0.0  # That the loop has stood still for it so far.


class StateJob:
    can_wait = True

    def __init__(self, save: Save) -> None:
        self._save = save

    def write(self, folder: Folder, ranks: Ranks | None) -> Files:
        rank, size = (ranks.rank, ranks.size) if ranks else (0, 1)
        own = self._save.staged.write(folder.filesystem, folder.path, rank, size, lambda item: gather(ranks, item))
        manifest = {name: size for files in gather(ranks, own) for name, size in files.items()}
        problem = None
        try:
            if rank == 0 and self._save.metadata:
                folder.write(METADATA, json.dumps(self._save.metadata).encode())
            problem = damage(manifest, folder.sizes()) if rank == 0 else None
        except Exception as error:  # The other ranks must hear of it.
            problem = str(error)
        if problem := gather(ranks, problem)[0]:
            raise OSError(problem)
        return manifest

    def finish(self, stored: bool) -> None:
        self._save.staged.release()


@cache
def stager() -> Any:
    """One for the process, so that a reused actor keeps its buffers."""
    from raytrack.state import Stager

    return Stager()


def check_arguments(checkpoint: Any, state: Any, move: Any) -> None:
    if state is not None:
        check_state(state)
    if checkpoint is not None and state is not None:
        raise ValueError("give checkpoint or state, not both")
    if not isinstance(move, bool):
        raise TypeError(f"move must be True or False, got {move!r}")
    if move and state is not None:
        raise ValueError("move is for a checkpoint's folder; a state is always copied")


def check_state(state: Any) -> None:
    if not isinstance(state, dict):
        raise TypeError(f"state must be a dict, as in {{'model': model, 'step': 3}}; got a {type(state).__name__}")


def check_movable(checkpoint: Any, trial: Folder) -> None:
    if checkpoint.filesystem.type_name != "local":
        raise ValueError(f"move=True takes over a folder on local disk, and {checkpoint.path} is not on one")
    source = Path(checkpoint.path).resolve()
    needed = [Path.cwd(), Path.home(), *([Path(trial.path).resolve()] if trial.is_local else [])]
    if inside := [path for path in needed if path.is_relative_to(source)]:
        raise ValueError(f"move=True would remove {source}, which holds {inside[0]}. Save into a folder of its own.")
    for one in (source, *source.parents):
        if CHECKPOINT_NAME.fullmatch(one.name) and (
            one.parent.parent == Path(trial.path).resolve().parent
            or any((one.parent / name).exists() for name in ("journal", "result.json"))
        ):
            raise ValueError(f"{source} is in a checkpoint that a sweep keeps, so move=True must not take it")


def as_checkpoint(checkpoint: Any, in_ray: bool) -> Any:
    if checkpoint is None or hasattr(checkpoint, "as_directory"):
        return checkpoint
    if not isinstance(checkpoint, str | os.PathLike) or not os.path.isdir(checkpoint):
        raise ValueError(f"checkpoint must be Ray's Checkpoint or a folder that exists, got {checkpoint!r:.120}")
    return local_checkpoint(os.path.abspath(checkpoint)) if in_ray else checkpoint


def local_checkpoint(path: str) -> Any:
    from ray.tune import Checkpoint

    return Checkpoint.from_directory(path)


def store_estimator(save: Save, state: dict[str, Any]) -> None:
    """The estimator's state travels in the checkpoint's metadata, so every kind of restore finds it."""
    save.metadata = {_ESTIMATOR: state}
    try:
        if hasattr(save.checkpoint, "update_metadata"):
            save.checkpoint.update_metadata(save.metadata)
    except OSError as error:
        _once.warn("stow", f"The remaining-time estimate will start afresh after a restore: {error}")


def estimator_in(resumed: Any) -> dict[str, Any] | None:
    return resumed.get_metadata().get(_ESTIMATOR) if resumed else None
