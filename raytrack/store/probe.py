"""Learn about a store by writing a small file to it, and removing that again."""

import secrets
import time
from contextlib import suppress

from raytrack.store.folder import Folder, is_full
from raytrack.store.location import SWEEP

_SKEW_SECONDS = 900.0  # S3 and Azure refuse a client whose clock is further off than this.
_DAY = 86_400.0


def require_fit(experiment: Folder) -> None:
    """Refuse a store on which the journal, the lease or retention would go wrong."""
    top = experiment / SWEEP / f"probe-{secrets.token_hex(8)}"
    inner = top / "folder"
    need = "write a file, and on a disk rename it"
    try:
        inner.create()
        inner.write("file", b"1")
        need = "list a new file and its folder at once"
        _expect((top.folders(), top.sizes()), (["folder"], {"folder/file": 1}))
        need = "replace a file"
        inner.write("file", b"22")
        _expect((inner.read("file"), top.sizes()), (b"22", {"folder/file": 2}))
        need = "delete a folder"
        (experiment / SWEEP).delete_folder(top.name)
        _expect(top.sizes(), {})
    except Exception as error:  # A user's own filesystem can raise anything.
        with suppress(Exception):
            (experiment / SWEEP).delete_folder(top.name)
        if is_full(error):
            raise
        raise OSError(
            f"raytrack cannot use the {experiment.store} store at {experiment.path}, which must {need}: {error}. If "
            "this is a mounted bucket, give the bucket's URI as the storage_path, as in s3://bucket/runs"
        ) from error


def is_older(folder: Folder, written: float, seconds: float) -> bool:
    """Whether a file of ``folder`` was ``written`` over ``seconds`` ago. Ours may not be the clock that dated it."""
    age = time.time() - written
    if 0 <= age < seconds or age > _DAY:
        return age > seconds
    name = f".clock-{secrets.token_hex(8)}"
    with suppress(Exception):  # Storage is read-only or full, or keeps no times.
        try:
            folder.write(name, b"")
            return bool(folder.filesystem.get_file_info((folder / name).path).mtime_ns / 1e9 - written > seconds)
        finally:
            folder.discard([name])
    return age > seconds + _SKEW_SECONDS


def _expect(found: object, expected: object) -> None:
    if found != expected:
        raise OSError(f"it gave {found} in place of {expected}")
