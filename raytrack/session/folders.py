"""The folders that a loop reports: copied to storage, or with ``move=True`` taken over."""

import os
import shutil
import tempfile
from pathlib import Path

from raytrack._log import Once, logger
from raytrack._ranks import Ranks, gather
from raytrack.engine.manifests import METADATA, Files
from raytrack.session.checkpoints import Save
from raytrack.store.folder import Folder, is_full
from raytrack.store.uploads import Upload, require_room_for

_once = Once()


class FolderJob:
    """The files of all ranks form one checkpoint. A name that several ranks have is taken from the lowest."""

    def __init__(self, save: Save, target: Folder, ranks: Ranks | None) -> None:
        source = save.checkpoint and Folder(save.checkpoint.filesystem, save.checkpoint.path.rstrip("/"))
        found = gather(ranks, source.sizes() if source else {})
        self._manifest = {name: size for files in reversed(found) for name, size in files.items()}
        require_room_for(self._manifest, target)
        if clash := [
            name for files in found for name in files if name != METADATA and files[name] != self._manifest[name]
        ]:
            _once.warn(
                "clash", f"Several ranks report a different {clash[0]}; the lowest's is kept. Name shards apart."
            )
        rank = ranks.rank if ranks else 0
        own = {name: size for name, size in found[rank].items() if not any(name in files for files in found[:rank])}
        self._aside: Path | None = None
        self._upload: Upload | None = None
        if source and save.move and own:
            self._aside = _set_aside(Path(source.path).resolve(), own)
            self._upload = Upload(Folder(source.filesystem, self._aside.as_posix()), target, own, link=True)
        elif source and not save.move:
            self._upload = Upload(source, target, own)
        # Within one disk the files are stored at once. Ranks may share one folder, so none removes it before all have
        # taken their files out.
        slow = self._aside is not None and not (target.is_local and _same_device(self._aside, Path(target.path)))
        parts = gather(ranks, (slow, source is not None and not save.move))
        if source and save.move:
            shutil.rmtree(source.path, ignore_errors=True)
        self.can_wait = any(slow for slow, _ in parts) and not any(copies for _, copies in parts)

    def write(self, folder: Folder, ranks: Ranks | None) -> Files:
        problem = None
        try:
            if self._upload is not None:
                self._upload()
        except Exception as error:  # The other ranks must hear of it.
            problem = f"{type(error).__name__}: {error}" if not isinstance(error, OSError) else str(error)
        if problems := [problem for problem in gather(ranks, problem) if problem]:
            if self._upload is not None and any(map(is_full, problems)):
                self._upload.withdraw()  # The driver deletes only what it has recorded, for which it needs room.
            raise OSError(problems[0])
        return self._manifest

    def finish(self, stored: bool) -> None:
        if self._aside is not None and stored:
            shutil.rmtree(self._aside, ignore_errors=True)
        elif self._aside is not None:
            logger.error(f"The files that could not be stored are kept in {self._aside}.")


def _set_aside(root: Path, files: Files) -> Path:
    """The files leave their folder now, so that the loop can use its name again. Storage has no part in that."""
    temporary = Path(tempfile.gettempdir())
    beside = temporary if _same_device(root, temporary) else root.parent
    aside = Path(tempfile.mkdtemp(prefix=".raytrack-upload-", dir=beside))
    # What a link points to is not ours to move. Links go first, as they may point to the other files.
    for name in sorted(files, key=lambda name: (root / name).resolve() == root / name):
        (aside / name).parent.mkdir(parents=True, exist_ok=True)
        (shutil.move if (root / name).resolve() == root / name else shutil.copyfile)(root / name, aside / name)
    return aside


def _same_device(one: Path, other: Path) -> bool:
    """``other`` may not exist yet, or be out of reach."""
    return one.stat().st_dev == next(filter(os.path.exists, (other, *other.absolute().parents))).stat().st_dev
