"""Score pass@k from the rollouts of verl's own validation, for ``VerlTrial``."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raytrack.inside import signs
from raytrack.integrations.common.prompt_labels import UniqueLabels, prompt_label
from raytrack.integrations.common.rewards import reward_or_nan
from raytrack.passk import passing
from raytrack.passk.scoring import score_rollouts

_ROLLOUTS = "__rollout_n__"  # verl's column for a prompt's own number of rollouts.


@dataclass(frozen=True)
class Prompt:
    source: str
    label: str
    rollouts: int


@dataclass(frozen=True)
class _Rollout:
    prompt: Prompt
    reward: float
    text: str


class Prompts:
    """In place of verl's validation loader. It asks for ``rollouts`` of each prompt, and remembers which is which."""

    def __init__(self, loader: Any, rollouts: int) -> None:
        self._loader = loader
        self.rollouts = rollouts
        self.by_uid: dict[str, Prompt] = {}

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self.by_uid = {}
        unique = UniqueLabels()
        for batch in self._loader:
            signs.give()
            size = len(batch["raw_prompt"])
            counts = batch.setdefault(_ROLLOUTS, np.array([self.rollouts] * size, dtype=object))
            sources = batch.get("data_source", ["unknown"] * size)
            labels = [prompt_label(prompt) for prompt in batch["raw_prompt"]]
            yield batch  # verl adds the column ``uid``, which is random.
            for uid, source, label, count in zip(batch["uid"], map(str, sources), labels, counts, strict=True):
                self.by_uid[uid] = Prompt(source, unique.add(source, label), int(count))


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
    """Score a validation. A rollout that verl lost fails.

    ``uids``, ``texts`` and each of the ``values`` have an entry for each rollout. The values are ``reward`` and
    whatever else the reward function gave.
    """
    if reward is not None and reward not in values:
        raise NoPassRule(f"--reward {reward} must be one of the reward function's results: {', '.join(values)}")
    rollouts = _rollouts(prompts, uids, values, texts, reward)
    rewards = np.array([rollout.reward for rollout in rollouts])
    try:
        passed = passing.passes(rewards, threshold)
    except passing.PartialRewards as error:
        raise NoPassRule(
            f"{error}. For pass@k, give the least reward that passes with --threshold, or have the reward function "
            "return acc too."
        ) from None
    return score_rollouts(
        passing.fill_missing(rewards),
        prompt_ids=[rollout.prompt.label for rollout in rollouts],
        k=k,
        passed=passed,
        datasets=[rollout.prompt.source for rollout in rollouts],
        completions=[rollout.text for rollout in rollouts],
    )


def _rollouts(
    prompts: dict[str, Prompt],
    uids: Sequence[str],
    values: dict[str, list[Any]],
    texts: Sequence[str],
    reward: str | None,
) -> list[_Rollout]:
    """List every rollout that was asked for, prompt by prompt."""
    # As in verl's own val-core, a data source that has acc is judged by that.
    judged_by = {prompt.source: reward or "reward" for prompt in prompts.values()}
    for uid, accuracy in zip(uids, values.get("acc", ()), strict=False):
        if accuracy is not None:
            judged_by[prompts[uid].source] = reward or "acc"
    by_uid = defaultdict(list)
    for index, (uid, text) in enumerate(zip(uids, texts, strict=True)):
        prompt = prompts[uid]
        value = values[judged_by[prompt.source]][index]
        by_uid[uid].append(_Rollout(prompt, reward_or_nan(value), text))
    rollouts = []
    for uid, prompt in prompts.items():
        lost = prompt.rollouts - len(by_uid[uid])
        rollouts += by_uid[uid]
        rollouts += [_Rollout(prompt, np.nan, "")] * lost
    return rollouts
