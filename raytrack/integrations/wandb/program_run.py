"""The record that a trial's program has a W&B run of its own, so that the driver makes no second one."""

import json
from dataclasses import asdict, dataclass

from raytrack.store.folder import Folder

_FILE = "wandb_run.json"


@dataclass(frozen=True)
class ProgramRun:
    run_id: str
    project: str | None
    entity: str | None
    online: bool
    files: str  # The folder of the files that the program saved with its run.

    def store(self, trial: Folder) -> None:
        trial.create()
        trial.write(_FILE, json.dumps(asdict(self)).encode())

    @classmethod
    def of(cls, trial: Folder) -> "ProgramRun | None":
        try:
            return cls(**json.loads(trial.read(_FILE)))
        except FileNotFoundError:
            return None
