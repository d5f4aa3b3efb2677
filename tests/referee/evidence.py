"""What a sweep printed and stored, read as a user would: from the command's output and the experiment's files."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow.parquet

from tests.referee.weights import FILE_NAMES, Weights, read_weights


@dataclass(frozen=True)
class Ending:
    """How one ``raytrack`` command ended."""

    code: int
    output: str


@dataclass
class Evidence:
    sweep: Ending
    first_try: Ending | None = None  # Where the command is run twice.
    status: dict[str, Any] | None = None  # Of ``status --json``, unless that failed.
    best: dict[str, Any] | None = None  # Of ``best --json``, unless that failed.
    best_weights: Weights = field(default_factory=dict)
    histories: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # By trial id.
    final_models: list[Weights] = field(default_factory=list)  # What the script itself saved at its end.
    fault_struck: bool = False
    leftovers: list[str] = field(default_factory=list)  # The commands of processes that outlived the sweep.


def parsed(ending: Ending) -> dict[str, Any] | None:
    if ending.code:
        return None
    return json.loads(ending.output)


def checkpoint_weights(path: str, experiment: Path) -> Weights:
    """Read the checkpoint that ``best`` names. ``experiment`` is the sweep's folder, or a copy of it from a bucket."""
    if "://" not in path:
        return read_weights(Path(path))
    inside = path.partition("?")[0].partition(f"/{experiment.name}/")[2]
    return read_weights(experiment / inside)


def histories(experiment: Path) -> dict[str, list[dict[str, Any]]]:
    found = {}
    for path in experiment.glob("*/history.parquet"):
        rows = pyarrow.parquet.read_table(path).to_pylist()
        if rows:
            found[rows[0]["trial_id"]] = rows
    return found


def final_models(folder: Path) -> list[Weights]:
    """All weights in the folder that are not a checkpoint's."""
    found = []
    for name in FILE_NAMES:
        for path in folder.rglob(name):
            if not path.parent.name.startswith("checkpoint"):
                found.append(read_weights(path))
    return found
