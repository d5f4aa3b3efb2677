"""Force files onto a disk, so that a power cut cannot lose them. ``Folder.sync`` calls this."""

import errno
import os
from collections.abc import Iterable
from pathlib import Path

from pyarrow.fs import FileSystem, FSSpecHandler, LocalFileSystem, SubTreeFileSystem

# Some mounts cannot sync a folder, or anything at all. There is then nothing to wait for.
_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)


def path_on_disk(filesystem: FileSystem, path: str) -> Path | None:
    """Return the operating system's path for a folder, or None if the folder is on no mounted disk."""
    if isinstance(filesystem, LocalFileSystem):
        return Path(path)
    if isinstance(filesystem, SubTreeFileSystem):
        return path_on_disk(filesystem.base_fs, filesystem.base_path + path)
    handler = getattr(filesystem, "handler", None)
    if isinstance(handler, FSSpecHandler) and getattr(handler.fs, "local_file", False):
        return Path(path)
    return None


def sync(root: Path, names: Iterable[str]) -> None:
    """Sync the named files and whole folders, and then each folder that leads to them, up to the one above ``root``."""
    parents = {root, root.parent}
    for name in names:
        _sync_tree(root / name)
        parents.update(root / parent for parent in Path(name).parents)
    for parent in sorted(parents, reverse=True):
        if os.access(parent, os.R_OK):
            sync_path(parent)


def sync_path(path: Path) -> None:
    """Sync one file, or one folder's list of names. What has been deleted meanwhile is passed over."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


def _sync_tree(top: Path) -> None:
    if top.is_file():
        sync_path(top)
    for folder, _, names in os.walk(top, topdown=False):
        for name in names:
            path = Path(folder, name)
            if path.is_file():  # Opening a pipe would wait for its writer.
                sync_path(path)
        sync_path(Path(folder))
