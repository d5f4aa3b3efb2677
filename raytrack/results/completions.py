"""What two checkpoints wrote for the prompts on which they differ, for ``raytrack compare`` and the report."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from raytrack.results.checkpoint import TrackedCheckpoint
from raytrack.results.stored_trial import StoredTrial
from raytrack.store import outcomes
from raytrack.store.folder import Folder


@dataclass
class KeptText:
    completion: str
    passed: bool


@dataclass
class SideBySide:
    """The texts that two checkpoints wrote for one prompt. On each side, those that passed come first."""

    prompt_id: Any
    a: list[KeptText]
    b: list[KeptText]


def of_checkpoint(checkpoint: TrackedCheckpoint, metric: str) -> pa.Table:
    """Read the completions of the validation that was reported with a checkpoint."""
    folder = Folder(checkpoint.filesystem, checkpoint.path)
    trial = StoredTrial(folder.parent)
    return trial.completions(outcomes.group_of(metric, trial.state.counted), checkpoint.step, folder.name)


def side_by_side(a: pa.Table, b: pa.Table, prompt_ids: list[Any]) -> list[SideBySide]:
    """Pair the completions of two validations by prompt. Prompts for which both kept some come first."""
    texts_a = _by_prompt(a)
    texts_b = _by_prompt(b)
    two_sided = []
    one_sided = []
    for prompt_id in prompt_ids:
        pair = SideBySide(prompt_id, texts_a[str(prompt_id)], texts_b[str(prompt_id)])
        if pair.a and pair.b:
            two_sided.append(pair)
        elif pair.a or pair.b:
            one_sided.append(pair)
    return two_sided + one_sided


def _by_prompt(table: pa.Table) -> dict[str, list[KeptText]]:
    texts = defaultdict(list)
    for row in sorted(table.to_pylist(), key=lambda row: not row["passed"]):
        texts[str(row["prompt_id"])].append(KeptText(row["completion"], row["passed"]))
    return texts
