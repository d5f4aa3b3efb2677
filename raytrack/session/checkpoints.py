"""The checkpoint of a report: its record, the checks of its arguments, and the job that writes a ``state``."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raytrack._log import Once
from raytrack._ranks import Ranks, gather, rank_of
from raytrack.engine.manifests import METADATA, Files, damage
from raytrack.engine.rows import CHECKPOINT_NAME
from raytrack.state import without_torch
from raytrack.store.folder import Folder

if TYPE_CHECKING:
    from raytrack.state.staging import Stager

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
    seconds: float = 0.0  # How long the loop has stood still for it so far.


class StateJob:
    """Writes a staged state. It is a ``Job`` of ``saves.py``."""

    can_wait = True
    not_finite: str | None = None

    def __init__(self, save: Save) -> None:
        self._save = save

    def write(self, folder: Folder, ranks: Ranks | None) -> Files:
        rank = rank_of(ranks)
        world = 1
        if ranks:
            world = ranks.size
        staged = self._save.staged
        written = staged.write(folder.filesystem, folder.path, rank, world, partial(gather, ranks))
        manifest: Files = {}
        for files, not_finite in gather(ranks, (written, staged.not_finite)):
            manifest.update(files)
            self.not_finite = self.not_finite or not_finite
        problem = None
        if rank == 0:
            problem = self._complete(folder, manifest)
        problem = gather(ranks, problem)[0]
        if problem:
            raise OSError(problem)
        return manifest

    def _complete(self, folder: Folder, manifest: Files) -> str | None:
        """Write the metadata and check the files. Return what went wrong, as the other ranks must hear of it."""
        try:
            if self._save.metadata:
                folder.write(METADATA, json.dumps(self._save.metadata).encode())
            return damage(manifest, folder.sizes())
        except Exception as error:
            return str(error)

    def finish(self, stored: bool) -> None:
        self._save.staged.release()


@cache
def stager() -> "Stager":
    """Return the process's one ``Stager``, so that a reused actor keeps its buffers."""
    from raytrack.state.staging import Stager

    return Stager()


def stage(state: dict[str, Any]) -> Any:
    """Copy a state, for a ``StateJob`` to write."""
    if without_torch.can_save(state):
        return without_torch.Pickled(state)
    return stager().stage(state)


def restore(state: dict[str, Any], checkpoint: Any, rank: int | None) -> None:
    """Fill a state from what a ``StateJob`` wrote. ``rank`` defaults to that of ``torch.distributed``."""
    folder = Folder(checkpoint.filesystem, checkpoint.path)
    if folder.has(without_torch.FILE):
        without_torch.load(state, folder)
    else:
        from raytrack.state.loading import load

        load(state, folder.filesystem, folder.path, rank)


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
    """Raise if ``move=True`` would take a folder that is not the loop's to give away."""
    if checkpoint.filesystem.type_name != "local":
        raise ValueError(f"move=True takes over a folder on local disk, and {checkpoint.path} is not on one")
    source = Path(checkpoint.path).resolve()
    needed = [Path.cwd(), Path.home()]
    if trial.is_local:
        needed.append(Path(trial.path).resolve())
    for path in needed:
        if path.is_relative_to(source):
            raise ValueError(f"move=True would remove {source}, which holds {path}. Save into a folder of its own.")
    if any(_is_kept_by_a_sweep(path, trial) for path in (source, *source.parents)):
        raise ValueError(f"{source} is in a checkpoint that a sweep keeps, so move=True must not take it")


def _is_kept_by_a_sweep(path: Path, trial: Folder) -> bool:
    """Say whether this is a checkpoint's folder, in a trial of this sweep or of any other."""
    if not CHECKPOINT_NAME.fullmatch(path.name):
        return False
    its_trial = path.parent
    if its_trial.parent == Path(trial.path).resolve().parent:
        return True
    return (its_trial / "journal").exists() or (its_trial / "result.json").exists()


def as_checkpoint(checkpoint: Any, checkpoint_at: Callable[[str], Any]) -> Any:
    """Check a report's ``checkpoint``, and turn a folder's path into an object that has its filesystem too."""
    if checkpoint is None or hasattr(checkpoint, "as_directory"):
        return checkpoint
    if not isinstance(checkpoint, str | os.PathLike) or not os.path.isdir(checkpoint):
        raise ValueError(f"checkpoint must be Ray's Checkpoint or a folder that exists, got {checkpoint!r:.120}")
    return checkpoint_at(os.path.abspath(checkpoint))


def store_estimator(save: Save, state: dict[str, Any]) -> None:
    """Put the estimator's state in the checkpoint's metadata, where every kind of restore finds it."""
    save.metadata = {_ESTIMATOR: state}
    try:
        if hasattr(save.checkpoint, "update_metadata"):
            save.checkpoint.update_metadata(save.metadata)
    except OSError as error:
        _once.warn("stow", f"The remaining-time estimate will start afresh after a restore: {error}")


def estimator_in(checkpoint: Any) -> dict[str, Any] | None:
    """Return what ``store_estimator`` put in this checkpoint, if there is a checkpoint."""
    if not checkpoint:
        return None
    return checkpoint.get_metadata().get(_ESTIMATOR)
