"""What two checkpoints wrote for the prompts on which they differ."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from raytrack.results.checkpoint import TrackedCheckpoint
from raytrack.results.stored_trial import StoredTrial
from raytrack.store import outcomes
from raytrack.store.folder import Folder


@dataclass
class SideBySide:
    """Each side has a ``completion`` and whether it ``passed``, with a passing one first."""

    prompt_id: Any
    a: list[dict[str, Any]]
    b: list[dict[str, Any]]


def of_checkpoint(checkpoint: TrackedCheckpoint, metric: str) -> pa.Table:
    trial, _, name = checkpoint.path.rpartition("/")
    stored = StoredTrial(Folder(checkpoint.filesystem, trial))
    return stored.completions(outcomes.group_of(metric, stored.state.counted), checkpoint.step, name)


def side_by_side(a: pa.Table, b: pa.Table, prompt_ids: list[Any]) -> list[SideBySide]:
    """Each table has the completions of one validation. Prompts for which both kept some come first."""
    first, second = _by_prompt(a), _by_prompt(b)
    found = [SideBySide(one, first[str(one)], second[str(one)]) for one in prompt_ids]
    return sorted((one for one in found if one.a or one.b), key=lambda one: not (one.a and one.b))


def _by_prompt(table: pa.Table) -> dict[str, list[dict[str, Any]]]:
    found = defaultdict(list)
    for row in sorted(table.to_pylist(), key=lambda row: not row["passed"]):
        found[str(row["prompt_id"])].append({"completion": row["completion"], "passed": row["passed"]})
    return found
