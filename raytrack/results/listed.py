"""What Ray's snapshots say of each trial, from Ray 1 on. Pickles in them are scanned, and never run."""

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
    trial_id: str
    state: str
    before_2_7: bool  # Ray then named a checkpoint's folder by its step.
    config: Row = field(default_factory=dict)
    manager: str = ""  # Ray's checkpoint manager, pickled, in hexadecimal.

    def checkpoints(self) -> tuple[dict[str, int], int | None]:
        """The step of each checkpoint's folder that Ray had recorded, and its ``checkpoint_frequency``."""
        steps: dict[str, int] = {}
        name = before = frequency = None
        with suppress(ValueError, LookupError):
            for value in _values(bytes.fromhex(self.manager)):
                if isinstance(value, str) and "/" in value and CHECKPOINT_NAME.fullmatch(value.rpartition("/")[2]):
                    name = value.rpartition("/")[2]
                elif before == "training_iteration" and name and type(value) is int:
                    steps[name], name = value, None
                elif before == "checkpoint_frequency" and type(value) is int:
                    frequency = value
                before = value
        return steps, frequency


def snapshot_files(experiment: Folder) -> list[str]:
    return list(filter(_SNAPSHOT.fullmatch, experiment.files()))


def listed_trials(experiment: Folder) -> tuple[dict[str, Listed], list[str]]:
    """By folder, as the newest snapshot that has each says; and the folders of the newest. A torn one has none."""
    found: dict[str, Listed] = {}
    newest: dict[str, Listed] = {}
    for name in snapshot_files(experiment):
        try:
            snapshot = json.loads(experiment.read(name))
            entries = snapshot.get("trial_data") or [[entry, None] for entry in snapshot.get("checkpoints", ())]
            newest = dict(_listed(state, metadata, "checkpoints" in snapshot) for state, metadata in entries)
        except (ValueError, LookupError, TypeError, AttributeError):
            newest = {}
        found |= newest
    return found, list(newest)


def _listed(state: Any, metadata: str | None, before_2_7: bool) -> tuple[str, Listed]:
    state = json.loads(state) if isinstance(state, str) else state
    paths = [state.get(key) for key in ("relative_logdir", "logdir", "_logdir")]
    path = next((path for path in paths if path and isinstance(path, str)), None)
    trial_id = str(state.get("trial_id") or "")
    folder = re.split(r"[/\\]", (path or trial_id).rstrip("/\\"))[-1]
    manager = json.loads(metadata or "{}").get("checkpoint_manager")
    config = state["config"] if isinstance(state.get("config"), dict) else {}
    pickled = manager.get("value", "") if isinstance(manager, dict) else ""
    return folder, Listed(trial_id or folder, RAY_STATES.get(state["status"], "unknown"), before_2_7, config, pickled)


def _values(pickled: bytes) -> Iterator[Any]:
    """The strings and numbers of a pickle in order, with ``None`` for anything else."""
    memo: list[Any] = []
    last = None
    for operation, argument, _ in pickletools.genops(pickled):
        if operation.name == "MEMOIZE":
            memo.append(last)
        elif operation.name != "FRAME":
            last = memo[int(str(argument))] if operation.name.endswith("GET") else argument
            yield last
