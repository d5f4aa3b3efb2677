"""Store a folder that a loop reports: copy it, or with ``move=True`` take it over. ``saves.py`` runs the job."""

import os
import shutil
import tempfile
from pathlib import Path

from raytrack._log import Once, logger
from raytrack._ranks import Ranks, gather, rank_of
from raytrack.engine.manifests import METADATA, Files
from raytrack.session.checkpoints import Save
from raytrack.store.folder import Folder, is_full
from raytrack.store.uploads import Upload, require_room_for

_once = Once()


class FolderJob:
    """Stores the files of all ranks as one checkpoint. A name that several ranks have is taken from the lowest.

    Every rank makes one together, on the loop's thread. By then a moved folder is gone, and its name is free again.
    """

    not_finite: str | None = None

    def __init__(self, save: Save, target: Folder, ranks: Ranks | None) -> None:
        source = None
        files: Files = {}
        if save.checkpoint:
            source = Folder(save.checkpoint.filesystem, save.checkpoint.path.rstrip("/"))
            files = source.sizes()
        files_by_rank = gather(ranks, files)
        self._manifest: Files = {}
        for rank_files in reversed(files_by_rank):
            self._manifest.update(rank_files)
        require_room_for(self._manifest, target)
        _warn_of_clash(files_by_rank, self._manifest)

        share = _share_of(rank_of(ranks), files_by_rank)
        self._aside: Path | None = None  # Where moved files wait for their upload.
        self._upload: Upload | None = None
        if source and save.move and share:
            self._aside = _set_aside(Path(source.path).resolve(), share)
            self._upload = Upload(Folder(source.filesystem, self._aside.as_posix()), target, share, link=True)
        elif source and not save.move:
            self._upload = Upload(source, target, share)

        is_copied = source is not None and not save.move
        # Ranks may share one folder, so none removes it before this exchange shows that all have taken their files out.
        answers = gather(ranks, (self._moves_slowly(target), is_copied))
        if source and save.move:
            shutil.rmtree(source.path, ignore_errors=True)
        any_is_slow = any(is_slow for is_slow, _ in answers)
        any_is_copied = any(copied for _, copied in answers)  # The loop may change such a folder once it goes on.
        self.can_wait = any_is_slow and not any_is_copied

    def write(self, folder: Folder, ranks: Ranks | None) -> Files:
        problems = [problem for problem in gather(ranks, self._try_upload()) if problem]
        if not problems:
            return self._manifest
        if self._upload is not None and any(map(is_full, problems)):
            self._upload.withdraw()  # The driver deletes only what it has recorded, for which it needs room.
        raise OSError(problems[0])

    def finish(self, stored: bool) -> None:
        if self._aside is None:
            return
        if stored:
            shutil.rmtree(self._aside, ignore_errors=True)
        else:
            logger.error(f"The files that could not be stored are kept in {self._aside}.")

    def _moves_slowly(self, target: Folder) -> bool:
        """Say whether moved files must leave their disk. Within one disk they are stored at once."""
        if self._aside is None:
            return False
        return not (target.is_local and _same_device(self._aside, Path(target.path)))

    def _try_upload(self) -> str | None:
        """Upload this rank's files. Return what went wrong, as the other ranks must hear of it."""
        try:
            if self._upload is not None:
                self._upload()
        except OSError as error:
            return str(error)
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        return None


def _warn_of_clash(files_by_rank: list[Files], manifest: Files) -> None:
    for files in files_by_rank:
        for name, size in files.items():
            if name != METADATA and size != manifest[name]:
                _once.warn(
                    "clash", f"Several ranks report a different {name}; the lowest's is kept. Name shards apart."
                )
                return


def _share_of(rank: int, files_by_rank: list[Files]) -> Files:
    """Return the files that this rank stores, which are those that no lower rank has."""
    taken: set[str] = set()
    for files in files_by_rank[:rank]:
        taken.update(files)
    return {name: size for name, size in files_by_rank[rank].items() if name not in taken}


def _set_aside(root: Path, files: Files) -> Path:
    """Move the files to a new folder on the same disk, and return it. The loop can then use the old name again."""
    parent = Path(tempfile.gettempdir())
    if not _same_device(root, parent):
        parent = root.parent
    aside = Path(tempfile.mkdtemp(prefix=".raytrack-upload-", dir=parent))
    # Links go first, as they may point to the other files.
    for name in sorted(files, key=lambda name: not _is_linked(root / name)):
        (aside / name).parent.mkdir(parents=True, exist_ok=True)
        if _is_linked(root / name):  # What a link points to is not ours to move.
            shutil.copyfile(root / name, aside / name)
        else:
            shutil.move(root / name, aside / name)
    return aside


def _is_linked(path: Path) -> bool:
    """Say whether this is a link, or lies in a folder that is one."""
    return path.resolve() != path


def _same_device(path: Path, other: Path) -> bool:
    """Say whether both are on one disk. If ``other`` is missing or out of reach, its nearest parent counts."""
    nearest = next(filter(os.path.exists, (other, *other.absolute().parents)))
    return path.stat().st_dev == nearest.stat().st_dev
