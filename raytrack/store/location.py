"""Where things are in an experiment's folder."""

import os
import re
from pathlib import Path
from urllib.parse import quote

from pyarrow.fs import FileSystem, FileType, LocalFileSystem

from raytrack.store.folder import Folder

JOURNAL = "journal"  # In each trial's folder, and in the sweep's.
SHARED_OUTPUT = "shared_output.txt"  # In ``SWEEP``: a path to which a command's trials all save their models.
SWEEP = "raytrack"  # The folder, beside the trials', for what belongs to the whole sweep.
FINALISTS = "finalists"  # In it: a journal of its own, as the sweep may be writing to the other.
RECORD = "sweep_file.json"  # In it: what ``raytrack sweep`` remembers.
# An S3 bucket's name has no colon, so there a secret may have a slash in it, as those of AWS do.
_KEY = re.compile(r"(?<=s3://)[^/:@\s]*:[^@\s]*@|(?<=://)[^/:@\s]*:[^/\s]*@")
# What ``$STORAGE/name`` gives where the storage has a query. No value of these options has a slash.
_NAME_AFTER_QUERY = re.compile(r"[?&](?:scheme|region|allow_bucket_\w+)=[\w-]*/")


def without_key(text: str) -> str:
    """Remove the ``key:secret@`` of each URI in a text, and the signature in its query."""
    return re.sub(r"(?<=[?&])sig=[^&\s]*", "sig=", _KEY.sub("", text))


def open_uri(uri: str) -> tuple[FileSystem, str]:
    """Call ``FileSystem.from_uri``, whose errors would show the URI's secret."""
    if _NAME_AFTER_QUERY.search(uri):
        raise ValueError(f"In {without_key(uri)}, the folder's name must go before the '?'.")
    escaped = _KEY.sub(lambda key: quote(key[0], safe=":@%"), uri, count=1)
    try:
        filesystem, path = FileSystem.from_uri(escaped)
    except ValueError as error:
        raise ValueError(without_key(str(error))) from None
    except OSError as error:
        raise OSError(without_key(str(error))) from None
    return filesystem, path


def locate(path: str | os.PathLike[str], filesystem: FileSystem | None = None) -> Folder:
    """Open an experiment's folder, which must exist, by its path or URI."""
    text = os.fspath(path)
    if filesystem is None and "://" in text:
        filesystem, text = open_uri(text)
    elif filesystem is None:
        filesystem, text = LocalFileSystem(), Path(text).expanduser().resolve().as_posix()
    text = text.rstrip("/") or "/"
    if filesystem.get_file_info(text).type != FileType.Directory:
        raise FileNotFoundError(f"{text} is not a folder. Give the experiment's: <storage_path>/<name>.")
    return Folder(filesystem, text)
