"""Gather a TRL trainer's rollouts from all ranks, and group them by prompt, for ``TrlReporting`` to score."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from raytrack.integrations.common.prompt_labels import UniqueLabels
from raytrack.integrations.common.surroundings import from_all_ranks
from raytrack.integrations.huggingface.pass_rule import PassRule
from raytrack.integrations.huggingface.rollouts import Batch, Prompt


@dataclass(frozen=True)
class Share:
    """What one rank tells the others of one batch. Only an evaluation's has ``prompts`` and ``texts``."""

    training: bool
    prompts: list[Prompt] | None
    rewards: np.ndarray
    texts: list[str] | None


@dataclass(frozen=True)
class Evaluation:
    """An evaluation's rollouts. Each list has one entry for each prompt."""

    ids: list[str]
    datasets: list[str | None]
    rewards: list[list[float]]
    texts: list[list[str]] | None


def gather_shares(batches: list[Batch], rule: PassRule, with_texts: bool) -> list[Share]:
    """Return all ranks' shares, batch by batch, and within a batch in the order of the ranks. Every rank calls it."""
    of_this_rank = []
    for batch in batches:
        texts = None
        if with_texts:
            texts = batch.texts
        of_this_rank.append(Share(batch.training, batch.prompts, rule.rewards(batch), texts))
    shares: list[Share] = []
    for of_one_batch in zip(*from_all_ranks(of_this_rank), strict=True):
        shares.extend(of_one_batch)
    return shares


def group_training(shares: list[Share], size: int) -> list[np.ndarray]:
    """Return the rewards of each training prompt. In the order of the ranks, its ``size`` rollouts are side by side."""
    rewards = [share.rewards for share in shares if share.training]
    if not rewards:
        return []
    return list(np.concatenate(rewards).reshape(-1, size))


def group_evaluation(shares: list[Share], wanted: int) -> Evaluation:
    """Give each evaluated prompt the same number of rollouts, and at most ``wanted``.

    Some have more, as the last batch is filled up with prompts that have had their rollouts already.
    """
    rewards: dict[Prompt, list[float]] = defaultdict(list)
    texts: dict[Prompt, list[str]] = defaultdict(list)
    for share in shares:
        if not share.prompts:
            continue
        share_texts = share.texts or [""] * len(share.prompts)
        for prompt, reward, text in zip(share.prompts, share.rewards, share_texts, strict=True):
            rewards[prompt].append(reward)
            texts[prompt].append(text)
    fewest = min([wanted, *map(len, rewards.values())])
    prompts = sorted(rewards)
    labels = UniqueLabels()
    kept_texts = None
    if all(share.texts for share in shares if share.prompts):
        kept_texts = [texts[prompt][:fewest] for prompt in prompts]
    return Evaluation(
        ids=[labels.add(prompt.dataset, prompt.label) for prompt in prompts],
        datasets=[prompt.dataset for prompt in prompts],
        rewards=[rewards[prompt][:fewest] for prompt in prompts],
        texts=kept_texts,
    )
