"""Where things are in an experiment's folder."""

import os
from pathlib import Path

from pyarrow.fs import FileSystem, FileType, LocalFileSystem

from raytrack.store.folder import Folder

JOURNAL = "journal"  # In each trial's folder, and in the sweep's.
SWEEP = "raytrack"  # The folder, beside the trials', for what belongs to the whole sweep.
FINALISTS = "finalists"  # In it: a journal of its own, as the sweep may be writing to the other.


def locate(path: str | os.PathLike[str], filesystem: FileSystem | None = None) -> Folder:
    text = os.fspath(path)
    if filesystem is None and "://" in text:
        filesystem, text = FileSystem.from_uri(text)
    elif filesystem is None:
        filesystem, text = LocalFileSystem(), Path(text).expanduser().resolve().as_posix()
    text = text.rstrip("/") or "/"
    if filesystem.get_file_info(text).type != FileType.Directory:
        raise FileNotFoundError(f"{text} is not a folder. Give the experiment's: <storage_path>/<name>.")
    return Folder(filesystem, text)
