"""The notes that a program's processes leave for their trial, as lines of JSON in one file."""

import json
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

SCRATCH = "RAYTRACK_SCRATCH"  # The variable that names the attempt's scratch folder.
OVER = "over"  # The trial makes this file there when it wants no further report.
LOGGED_STEP = "logged_step"  # In a row that was logged with ``step=``. Rungs and ``--max-steps`` go by it.
_FILE = "notes.jsonl"


@dataclass
class Joined:
    """A process has begun to work for the trial. ``environment`` and ``files`` have a checksum for each name."""

    pid: int
    time: float
    rank: int
    accountable: bool  # False for a worker that its own parent ends, and whose errors that parent raises.
    words: list[str]
    environment: dict[str, int]
    files: dict[str, int]


@dataclass
class Looked:
    """The process has asked for the checkpoint to resume from."""

    pid: int


@dataclass
class Reported:
    """The process has called ``session.report``."""

    pid: int


@dataclass
class Settings:
    """The settings that the program's trainer really has."""

    values: dict[str, Any]


@dataclass
class ConfigRead:
    """The program has read ``wandb.config``."""


@dataclass
class RunBegan:
    """The program has called ``wandb.init``."""

    run_id: str
    project: str | None
    entity: str | None
    online: bool
    files: str  # ``run.dir``, from the folder that the program is in.


@dataclass
class StopPressed:
    """Someone has pressed the Stop button of the program's W&B run."""


@dataclass
class Logged:
    """A row of ``wandb.log``. One that is ``held`` was kept back in case a trainer or ``session.report`` would come."""

    metrics: dict[str, Any]
    held: bool = False


@dataclass
class Summary:
    """Values that the program has put in ``run.summary``."""

    metrics: dict[str, Any]


@dataclass
class SharedOutput:
    """The program has saved its model to a path that is not its trial's alone."""

    path: str


Note = Joined | Looked | Reported | Settings | ConfigRead | RunBegan | StopPressed | Logged | Summary | SharedOutput
_KINDS = {kind.__name__: kind for kind in Note.__args__}


def scratch() -> Path:
    return Path(os.environ[SCRATCH])


def write(note: Note) -> None:
    """One write to a file that is open for appending, so that the notes of several processes do not mix."""
    line = json.dumps([type(note).__name__, vars(note)], default=str) + "\n"
    os.write(_descriptor(), line.encode())


@cache
def _descriptor() -> int:
    return os.open(scratch() / _FILE, os.O_WRONLY | os.O_APPEND | os.O_CREAT)


class Reader:
    """Gives each note once, in order."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / _FILE
        self._path.touch()
        self._position = 0

    def new_notes(self) -> list[Note]:
        with self._path.open("rb") as file:
            file.seek(self._position)
            whole_lines = file.read().split(b"\n")[:-1]
        self._position += sum(len(line) + 1 for line in whole_lines)
        return [_KINDS[kind](**fields) for kind, fields in map(json.loads, whole_lines)]
