"""pass@k from verl's own validation."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from raytrack.integrations.huggingface.rollouts import prompt_label
from raytrack.passk import passing
from raytrack.passk.scoring import score_rollouts

_ROLLOUTS = "__rollout_n__"  # verl's column for a prompt's own number of rollouts.


class Prompt(NamedTuple):
    source: str
    label: str
    rollouts: int


class Prompts:
    """In place of verl's validation loader. It asks for ``rollouts`` of each prompt, and remembers which is which."""

    def __init__(self, loader: Any, rollouts: int) -> None:
        self._loader, self.rollouts = loader, rollouts
        self.by_uid: dict[str, Prompt] = {}

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self.by_uid, seen = {}, Counter[tuple[str, str]]()
        for batch in self._loader:
            size = len(batch["raw_prompt"])
            counts = batch.setdefault(_ROLLOUTS, np.array([self.rollouts] * size, dtype=object))
            sources, labels = batch.get("data_source", ["unknown"] * size), [*map(prompt_label, batch["raw_prompt"])]
            yield batch  # verl adds the column ``uid``, which is random.
            for uid, source, label, count in zip(batch["uid"], map(str, sources), labels, counts, strict=True):
                seen[source, label] += 1
                again = f" ({seen[source, label]})" if seen[source, label] > 1 else ""
                self.by_uid[uid] = Prompt(source, label + again, int(count))


class NoPassRule(ValueError):
    """The rewards do not say which rollouts pass."""


def score(
    prompts: dict[str, Prompt],
    uids: Sequence[str],
    values: dict[str, list[Any]],
    texts: Sequence[str],
    k: int | list[int],
    reward: str | None = None,
    threshold: float | None = None,
) -> dict[str, Any]:
    """``values`` has ``reward`` and whatever else the reward function gave. A rollout that verl lost fails."""
    if reward is not None and reward not in values:
        raise NoPassRule(f"--reward {reward} must be one of the reward function's results: {', '.join(values)}")
    # As in verl's own val-core, a data source that has acc is judged by that.
    has_acc = {prompts[uid].source for uid, acc in zip(uids, values.get("acc", ()), strict=False) if acc is not None}
    found = defaultdict(list)
    for at, (uid, text) in enumerate(zip(uids, texts, strict=True)):
        value = values[reward or ("acc" if prompts[uid].source in has_acc else "reward")][at]
        found[uid].append((np.nan if value is None else float(value), text))
    rows = [
        (prompt.source, prompt.label, *rollout)
        for uid, prompt in prompts.items()
        for rollout in found[uid] + [(np.nan, "")] * (prompt.rollouts - len(found[uid]))
    ]
    sources, ids, given, written = map(list, zip(*rows, strict=True))
    rewards = np.array(given)
    try:
        passed = passing.passes(rewards, threshold)
    except passing.PartialRewards as error:
        raise NoPassRule(
            f"{error}. For pass@k, give the least reward that passes with --threshold, or have the reward function "
            "return acc too."
        ) from None
    return score_rollouts(
        passing.fill_missing(rewards), prompt_ids=ids, k=k, passed=passed, datasets=sources, completions=written
    )
