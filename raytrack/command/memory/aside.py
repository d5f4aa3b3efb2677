"""Set a sweep's trials aside, so that it can start afresh under its name. Nothing is deleted.

``claim.py`` calls this while it holds the command's lease.
"""

import itertools
import posixpath

from raytrack.store import snapshots
from raytrack.store.folder import Folder
from raytrack.store.location import JOURNAL, RECORD, SWEEP

COMMAND_LEASE = "command"  # In the sweep's own folder.
_EARLIER = "earlier"
_STAYING = (RECORD, COMMAND_LEASE, _EARLIER, "lease")


def rename(experiment: Folder) -> str:
    """Give a whole experiment on a local disk another name, and return its new path."""
    parent = experiment.parent
    names = (f"{experiment.name}-void-{number}" for number in itertools.count(1))
    target = parent / next(name for name in names if not parent.has(name))
    experiment.filesystem.move(experiment.path, target.path)
    return target.path


def move_trials(experiment: Folder) -> str:
    """Move the trials, the journal and Ray's snapshot to a folder within the experiment's, and return its path."""
    earlier = experiment / SWEEP / _EARLIER
    target = earlier / str(len(earlier.folders()) + 1)
    (target / SWEEP).create()
    (target / SWEEP).write(RECORD, (experiment / SWEEP).read(RECORD))

    files = [name for name in experiment.files() if snapshots.STATE_FILE.fullmatch(name) or name == "report.html"]
    trials = [name for name in experiment.folders() if name != SWEEP and _is_trial(experiment / name)]
    _move(experiment, files, trials, target)

    files = [name for name in (experiment / SWEEP).files() if name not in _STAYING]
    folders = [name for name in (experiment / SWEEP).folders() if name not in _STAYING]
    _move(experiment / SWEEP, files, folders, target / SWEEP)
    return target.path


def _is_trial(folder: Folder) -> bool:
    return folder.has(JOURNAL) or folder.name.startswith(("command_", "added_"))


def _move(source: Folder, files: list[str], folders: list[str], target: Folder) -> None:
    source.guard()
    names = list(files)
    for folder in folders:
        if source.is_local:
            names.append(folder)
        else:  # A bucket moves only files.
            names += [f"{folder}/{name}" for name in (source / folder).sizes()]
    for name in names:
        (target / posixpath.dirname(name)).create()
        source.filesystem.move(f"{source.path}/{name}", f"{target.path}/{name}")
    for folder in folders:
        source.delete_folder(folder)  # A bucket's marks for its empty folders.
