"""A whole copy of Ray's experiment snapshot, to put back when a crash tears the original."""

import io
import json
import os
import pickletools
import re
import zipfile
import zlib
from collections.abc import Mapping

from pyarrow.fs import FileSystem

from raytrack._log import logger
from raytrack.store.folder import Folder
from raytrack.store.location import SWEEP, locate
from raytrack.store.trial_log import RAY_STATES

# Ray writes one of each for every session, and reads the newest of each kind.
STATE_FILE = re.compile(
    r"(experiment_state|basic-variant-state|search_gen_state|searcher-state|callback-states)-(.+)\.(?:json|pkl)"
)
_COPY = re.compile(r"snapshot-([0-9]{8})\.zip")


def save(experiment: Folder, files: Mapping[str, bytes]) -> None:
    """Store one session's state files: first as one archive, then where Ray looks for them."""
    folder = experiment / SWEEP
    folder.create()
    older = _copies(folder)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    folder.write(f"snapshot-{int(older[-1][9:17]) + 1 if older else 1:08d}.zip", buffer.getvalue())
    # The list of trials goes first: a searcher that is behind it repeats a trial, one that is ahead loses it.
    for name in sorted(files, key=lambda name: not name.startswith("experiment_state")):
        experiment.write(name, files[name])
    for name in older:
        folder.delete_file(name)


def sessions(experiment: Folder) -> list[str]:
    """The sessions that left a snapshot, oldest first."""
    matches = map(STATE_FILE.fullmatch, experiment.files())
    return [match[2] for match in matches if match and match[1] == "experiment_state"]


def ran_without_raytrack(experiment: Folder) -> bool:
    """Whether the newest snapshot is from a session that kept no journal."""
    return max(sessions(experiment), default="") > max(map(_session, _newest_copy(experiment)), default="")


def recover(path: str | os.PathLike[str], *, filesystem: FileSystem | None = None) -> list[str]:
    """Mend an experiment whose Ray snapshot is torn, and return the names of the torn files.

    They are kept under ``raytrack/torn``. Resuming with ``TrackingCallback`` does this by itself.
    """
    experiment = locate(path, filesystem)
    if not (sessions(experiment) or experiment.has(SWEEP)):
        raise FileNotFoundError(f"{experiment.path} is not an experiment's folder.")
    return mend(experiment)


def mend(experiment: Folder) -> list[str]:
    files = {name: experiment.read(name) for name in experiment.files() if STATE_FILE.fullmatch(name)}
    torn = [name for name, data in files.items() if not _whole(name, data)]
    if not torn:
        return []
    copy = _newest_copy(experiment)
    lost = set(map(_session, torn)) - set(map(_session, copy))
    if not copy and not set(sessions(experiment)) - lost and has_progress(experiment):
        raise ValueError(
            f"{experiment.path}/{torn[0]} is torn, and there is no earlier snapshot or copy to put in its place. "
            "Nothing was changed; raytrack.load still opens the results and checkpoints."
        )
    aside = experiment / SWEEP / "torn"
    aside.create()
    # The torn files are replaced last, so that a crash in here leaves the same job to do again.
    for name in sorted(files, key=lambda name: name in torn):
        if _session(name) in map(_session, torn):
            aside.write(name, files[name])
            if name in copy:
                experiment.write(name, copy[name])
            else:
                experiment.delete_file(name)
    logger.warning(f"Recovered {experiment.path} from a torn {', '.join(torn)}.")
    return torn


def trial_states(experiment: Folder) -> dict[str, str]:
    """The state of each trial's folder, from the plain JSON of the newest snapshot; empty if it is torn."""
    try:
        snapshot = json.loads(experiment.read(f"experiment_state-{sessions(experiment)[-1]}.json"))
        trials = [json.loads(state) for state, _ in snapshot["trial_data"]]
        return {trial["relative_logdir"]: RAY_STATES[trial["status"]] for trial in trials}
    except (ValueError, LookupError, TypeError):
        return {}


def has_progress(experiment: Folder) -> bool:
    """Whether any trial has a journal or a checkpoint."""
    return any((experiment / name).folders() for name in experiment.folders() if name != SWEEP)


def _session(name: str) -> str:
    match = STATE_FILE.fullmatch(name)
    return match[2] if match else ""


def _copies(folder: Folder) -> list[str]:
    return list(filter(_COPY.fullmatch, folder.files()))


def _newest_copy(experiment: Folder) -> dict[str, bytes]:
    folder = experiment / SWEEP
    for name in reversed(_copies(folder)):
        try:
            with zipfile.ZipFile(io.BytesIO(folder.read(name))) as archive:
                return {member: archive.read(member) for member in archive.namelist() if _session(member)}
        except (zipfile.BadZipFile, zlib.error):
            logger.warning(f"{folder.path}/{name} is damaged, and is skipped.")
    return {}


def _whole(name: str, data: bytes) -> bool:
    try:
        if name.startswith("experiment_state"):
            json.loads(data)
        elif data[:1] in (b"", b"\x80"):  # A searcher may save in a format of its own, which is taken on trust.
            for _ in pickletools.genops(data):  # Walks the opcodes and runs none.
                pass
    except ValueError:
        return False
    return True
