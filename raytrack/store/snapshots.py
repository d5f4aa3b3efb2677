"""Ray's experiment snapshot in storage: a copy to put back when a crash tears it, and the trials made since."""

import io
import json
import os
import pickletools
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from pyarrow.fs import FileSystem

from raytrack._log import logger
from raytrack.engine.events import SessionBegan
from raytrack.store.folder import Folder
from raytrack.store.journal import Journal
from raytrack.store.lease import Lease
from raytrack.store.location import JOURNAL, SWEEP, locate

# Ray writes one of each for every session, and reads the newest of each kind.
STATE_FILE = re.compile(
    r"(experiment_state|basic-variant-state|search_gen_state|searcher-state|callback-states)-([^/\\]+)\.(?:json|pkl)"
)
_COPY = "snapshot"  # An archive of one session's state files.
_ADDITION = "added"  # An archive of the trials that were made since the last copy.


def save(experiment: Folder, files: Mapping[str, bytes]) -> None:
    """Store one session's state files: first as one archive, then where Ray looks for them."""
    folder = experiment / SWEEP
    folder.create()
    older = _zips(folder, _COPY) + _zips(folder, _ADDITION)
    copy = _write_zip(folder, _COPY, files)
    if older:
        folder.sync([copy])
    # The list of trials goes first: a searcher that is behind it repeats a trial, one that is ahead loses it.
    for name in sorted(files, key=lambda name: not name.startswith("experiment_state")):
        experiment.write(name, files[name])
    if older:
        experiment.sync(files)
    for name in older:
        folder.delete_file(name)


def add(experiment: Folder, session: str, trials: list[Any], searcher: Mapping[str, bytes]) -> None:
    """Store the entries of trials that the session's last ``save`` did not name, with the searcher's files if any."""
    listed = {_trials_file(session): json.dumps({"trial_data": trials}).encode()}
    _write_zip(experiment / SWEEP, _ADDITION, {**listed, **searcher})


def missing(experiment: Folder) -> tuple[list[Any], dict[str, bytes]]:
    """The added trials that the newest snapshot lacks, and the searcher as it was after the last of them.

    After a damaged addition the searcher stays behind, so that it makes the lost trial again.
    """
    name = _trials_file(sessions(experiment)[-1])
    additions = list(_read_zips(experiment / SWEEP, _ADDITION))
    if not additions:
        return [], {}
    in_snapshot = _entries(experiment.read(name))
    trials: dict[str, Any] = {}
    searcher: dict[str, bytes] = {}
    intact = True
    for files in reversed(additions):
        if not files:
            intact = False
        if name not in files:
            continue
        entries = _entries(files.pop(name))
        new = {trial_id: entry for trial_id, entry in entries.items() if trial_id not in in_snapshot}
        trials |= new
        if new and intact:
            searcher = files
    return list(trials.values()), searcher


def sessions(experiment: Folder) -> list[str]:
    """The sessions that left a snapshot, oldest first."""
    matches = map(STATE_FILE.fullmatch, experiment.files())
    return [match[2] for match in matches if match and match[1] == "experiment_state"]


def ran_without_raytrack(experiment: Folder) -> bool:
    """Whether the newest snapshot is from a session that kept no journal."""
    events = Journal(experiment / SWEEP / JOURNAL).read().events
    newest = max(sessions(experiment), default="")
    if any(isinstance(event, SessionBegan) and event.snapshot == newest for event in events):
        return False
    newest_copied = max(map(_session, _newest_copy(experiment)), default="")
    return newest > newest_copied


def recover(path: str | os.PathLike[str], *, filesystem: FileSystem | None = None) -> list[str]:
    """Mend an experiment whose Ray snapshot is torn, and return the names of the torn files.

    They are kept under ``raytrack/torn``. Resuming with ``TrackingCallback`` does this by itself.

    If every copy of the snapshot is lost, a resume makes the trials again from their journals. That loses failure
    counts, random draws, and the state of the searcher, the stopper and other callbacks. Resume without ``fail_fast``
    then.

    Args:
        path: The experiment's folder or URI.
        filesystem: A ``pyarrow.fs.FileSystem``, for a path that is neither local nor a URI.
    """
    experiment = locate(path, filesystem)
    if not (sessions(experiment) or experiment.has(SWEEP)):
        raise FileNotFoundError(f"{experiment.path} is not an experiment's folder.")
    with Lease(experiment, "raytrack recover") as lease:
        return mend(lease.folder)


def mend(experiment: Folder) -> list[str]:
    """Do the work of ``recover``, for a caller that holds the lease."""
    files = {name: experiment.read(name) for name in experiment.files() if STATE_FILE.fullmatch(name)}
    torn = [name for name, data in files.items() if not _whole(name, data)]
    if not torn:
        return []
    copy = _newest_copy(experiment)
    torn_sessions = set(map(_session, torn))
    lost = torn_sessions - set(map(_session, copy))
    journalled = bool(Journal(experiment / SWEEP / JOURNAL).files())
    can_resume = copy or set(sessions(experiment)) - lost or journalled
    if not can_resume and has_progress(experiment):
        raise ValueError(
            f"{experiment.path}/{torn[0]} is torn, and there is no earlier snapshot or copy to put in its place. "
            "Nothing was changed; raytrack.load still opens the results and checkpoints."
        )
    aside = experiment / SWEEP / "torn"
    aside.create()
    # The torn files are replaced last, so that a crash in here leaves the same job to do again.
    for name in sorted(files, key=lambda name: name in torn):
        if _session(name) in torn_sessions:
            aside.write(name, files[name])
            aside.sync([name])
            if name in copy:
                experiment.write(name, copy[name])
            else:
                experiment.delete_file(name)
    if lost:
        logger.warning(
            f"{', '.join(torn)} in {experiment.path} is torn and has no copy. It is set aside in {aside.path}."
        )
    else:
        logger.warning(f"Recovered {experiment.path} from a torn {', '.join(torn)}.")
    return torn


def has_progress(experiment: Folder) -> bool:
    """Whether any trial has a journal or a checkpoint."""
    return any((experiment / name).folders() for name in experiment.folders() if name != SWEEP)


def _session(name: str) -> str:
    """Return the session that a state file is from, or nothing for any other file."""
    match = STATE_FILE.fullmatch(name)
    if match is None:
        return ""
    return match[2]


def _trials_file(session: str) -> str:
    return f"experiment_state-{session}.json"


def _entries(snapshot: bytes) -> dict[str, Any]:
    """Return a snapshot's entries by trial id."""
    return {json.loads(entry[0])["trial_id"]: entry for entry in json.loads(snapshot)["trial_data"]}


def _zips(folder: Folder, kind: str) -> list[str]:
    return [name for name in folder.files() if re.fullmatch(rf"{kind}-[0-9]{{8}}\.zip", name)]


def _write_zip(folder: Folder, kind: str, files: Mapping[str, bytes]) -> str:
    """Store the files as the next archive of that kind, and return its name."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    older = _zips(folder, kind)
    number = 1
    if older:
        number += int(older[-1].removeprefix(f"{kind}-").removesuffix(".zip"))
    zip_name = f"{kind}-{number:08d}.zip"
    folder.write(zip_name, buffer.getvalue())
    return zip_name


def _read_zips(folder: Folder, kind: str) -> Iterator[dict[str, bytes]]:
    """Give the files of each archive of that kind, newest first. A damaged one has none."""
    for name in reversed(_zips(folder, kind)):
        try:
            with zipfile.ZipFile(io.BytesIO(folder.read(name))) as archive:
                yield {member: archive.read(member) for member in archive.namelist() if _session(member)}
        except (zipfile.BadZipFile, zlib.error):
            logger.warning(f"{folder.path}/{name} is damaged, and is skipped.")
            yield {}


def _newest_copy(experiment: Folder) -> dict[str, bytes]:
    return next(filter(None, _read_zips(experiment / SWEEP, _COPY)), {})


def _whole(name: str, data: bytes) -> bool:
    try:
        if name.startswith("experiment_state"):
            json.loads(data)
        elif data[:1] == b"\x80" or not data.strip(b"\0"):  # A format of a searcher's own is taken on trust.
            for _ in pickletools.genops(data):  # Walks the opcodes and runs none.
                pass
    except ValueError:
        return False
    return True
