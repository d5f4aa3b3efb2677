"""What Ray's snapshots say of each trial, from Ray 1 on. It tells of the trials that have no journal.

Pickles in the snapshots are scanned, and never run.
"""

import json
import pickletools
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from raytrack.engine.rows import CHECKPOINT_NAME, Row
from raytrack.store.folder import Folder

RAY_STATES = {
    "PENDING": "queued",
    "RUNNING": "running",
    "PAUSED": "paused",
    "TERMINATED": "finished",
    "ERROR": "failed",
}
_SNAPSHOT = re.compile(r"experiment_state(-.+)?\.json")


@dataclass
class Listed:
    """One trial in a snapshot."""

    trial_id: str
    state: str
    before_2_7: bool  # Ray then named a checkpoint's folder by its step.
    config: Row = field(default_factory=dict)
    manager: str = ""  # Ray's checkpoint manager, pickled, in hexadecimal.

    def checkpoints(self) -> tuple[dict[str, int], int | None]:
        """Find the step of each checkpoint's folder that Ray had recorded, and its ``checkpoint_frequency``."""
        steps: dict[str, int] = {}
        frequency = None
        name = None  # The folder whose step is yet to come.
        before = None  # A value follows its key.
        with suppress(ValueError, LookupError):
            for value in _values(bytes.fromhex(self.manager)):
                if isinstance(value, str) and "/" in value and CHECKPOINT_NAME.fullmatch(value.rpartition("/")[2]):
                    name = value.rpartition("/")[2]
                elif before == "training_iteration" and name and type(value) is int:
                    steps[name] = value
                    name = None
                elif before == "checkpoint_frequency" and type(value) is int:
                    frequency = value
                before = value
        return steps, frequency


def snapshot_files(experiment: Folder) -> list[str]:
    return list(filter(_SNAPSHOT.fullmatch, experiment.files()))


def listed_trials(experiment: Folder) -> tuple[dict[str, Listed], list[str]]:
    """Read all snapshots. A torn one has no trials.

    Return each trial by its folder, as the newest snapshot that has it says, and the folders of the newest snapshot.
    """
    trials: dict[str, Listed] = {}
    newest: dict[str, Listed] = {}
    for name in snapshot_files(experiment):
        try:
            snapshot = json.loads(experiment.read(name))
            entries = snapshot.get("trial_data") or [[entry, None] for entry in snapshot.get("checkpoints", ())]
            newest = dict(_listed(state, metadata, "checkpoints" in snapshot) for state, metadata in entries)
        except (ValueError, LookupError, TypeError, AttributeError):
            newest = {}
        trials |= newest
    return trials, list(newest)


def _listed(state: Any, metadata: str | None, before_2_7: bool) -> tuple[str, Listed]:
    """Read one entry of a snapshot. Return the name of the trial's folder, and the trial."""
    if isinstance(state, str):
        state = json.loads(state)
    paths = [state.get(key) for key in ("relative_logdir", "logdir", "_logdir")]
    path = next((path for path in paths if path and isinstance(path, str)), None)
    trial_id = str(state.get("trial_id") or "")
    folder = re.split(r"[/\\]", (path or trial_id).rstrip("/\\"))[-1]

    trial = Listed(trial_id or folder, RAY_STATES.get(state["status"], "unknown"), before_2_7)
    if isinstance(state.get("config"), dict):
        trial.config = state["config"]
    manager = json.loads(metadata or "{}").get("checkpoint_manager")
    if isinstance(manager, dict):
        trial.manager = manager.get("value", "")
    return folder, trial


def _values(pickled: bytes) -> Iterator[Any]:
    """Yield the strings and numbers of a pickle in order, with ``None`` for anything else."""
    memo: list[Any] = []
    last = None
    for operation, argument, _ in pickletools.genops(pickled):
        if operation.name == "MEMOIZE":
            memo.append(last)
        elif operation.name.endswith("GET"):
            last = memo[int(str(argument))]
            yield last
        elif operation.name != "FRAME":
            last = argument
            yield last
