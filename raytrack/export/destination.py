"""Make a folder appear whole or not at all.

The files are written in a hidden folder on the same disk, and moved when all is done. An export holds a lock on its
hidden folder, so the next one can tell, and remove, what a killed one has left.
"""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from raytrack.store import disk
from raytrack.store.folder import is_full
from raytrack.store.location import without_key

_HIDDEN = ".raytrack-export-"
_LOCK = "lock"


@dataclass(frozen=True)
class Workplace:
    model: Path  # What is here at the end becomes the user's folder.
    scratch: Path


def checked(folder: str) -> Path:
    """Refuse a destination that is not a new or an empty local folder."""
    if "://" in folder:
        raise ValueError(f"{without_key(folder)} is not a local folder. Export to one, and upload that.")
    if not folder:
        raise ValueError("the folder to export to has no name")
    target = Path(folder).expanduser().resolve()
    home = _nearest_existing(target)
    if not home.is_dir():
        raise ValueError(f"{home} is a file, and the export needs a folder")
    _remove_abandoned(home)
    _require_empty(target)
    return target


@contextmanager
def filling(target: Path) -> Iterator[Workplace]:
    """Give a place to write in, and move the model to ``target`` if the block ends well."""
    hidden = Path(tempfile.mkdtemp(prefix=_HIDDEN, dir=_nearest_existing(target)))
    try:
        with open(hidden / _LOCK, "w") as lock:
            with suppress(OSError):  # Some shared disks have no locks. There nothing counts as abandoned.
                fcntl.flock(lock, fcntl.LOCK_EX)
            place = Workplace(hidden / "model", hidden / "scratch")
            place.model.mkdir()
            place.scratch.mkdir()
            yield place
            disk.sync(hidden, [place.model.name])
            _require_empty(target, but=hidden)
            _move(place.model, target)
    except OSError as error:
        if not is_full(error):
            raise
        raise OSError(f"No space left to export to {target}. Free some, or name a folder on a larger disk.") from error
    finally:
        shutil.rmtree(hidden, ignore_errors=True)


def _move(model: Path, target: Path) -> None:
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        model.rename(target)
        return
    # A folder that exists may be a mount, or a shell's own, so it must stay. The card comes last.
    names = sorted(os.listdir(model), key=lambda name: name == "README.md")
    try:
        for name in names:
            (model / name).rename(target / name)
    except BaseException:
        for name in names:
            if not (model / name).exists():
                (target / name).rename(model / name)
        raise


def _require_empty(target: Path, but: Path | None = None) -> None:
    if not target.exists():
        return
    names = sorted(path.name for path in target.iterdir() if path != but)
    if names:
        raise ValueError(f"{target} is not empty: it has {names[0]}. Name a new folder, or an empty one.")


def _nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.exists())


def _remove_abandoned(home: Path) -> None:
    for hidden in home.glob(f"{_HIDDEN}*"):
        with suppress(OSError), open(hidden / _LOCK, "r+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(hidden)
