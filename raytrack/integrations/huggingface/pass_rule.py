"""Which of a TRL trainer's rewards decide a pass, and the scores that follow."""

import math
from collections.abc import Iterable
from numbers import Real
from typing import Any

import numpy as np

from raytrack.integrations.common.surroundings import option
from raytrack.integrations.huggingface.rollouts import Batch
from raytrack.metrics.checks import whole_number
from raytrack.passk import passing
from raytrack.passk.scoring import score_rollouts


class PassRule:
    """What the ``k``, ``reward`` and ``threshold`` of ``trl.fit`` ask for.

    ``weights`` has one for each reward function, and is empty if nothing says which of several decides.
    """

    def __init__(self, trainer: Any, k: Any, reward: Any, threshold: float | None) -> None:
        self.has_k = k is not None
        self.is_asked_for = self.has_k or reward is not None or threshold is not None
        if k is None:
            k = trainer.num_generations_eval
        if not isinstance(k, Iterable):
            k = [k]
        self.ks = [whole_number("k", count) for count in k]
        if not self.ks:
            raise ValueError("k is empty; give one or more, or leave it out")
        self.threshold = _checked_threshold(threshold)
        self._is_sum = reward is None and threshold is not None
        self.weights = _weights(trainer, reward, threshold)

    def adopt_weights(self, weights: list[float]) -> None:
        """Judge a weighted sum as the sweep's first trial does, though the sweep varies ``reward_weights``."""
        if self._is_sum and len(weights) == len(self.weights):
            self.weights = weights

    def rewards(self, batch: Batch) -> np.ndarray:
        """Return each rollout's weighted sum. It is NaN where no function that counts gave a reward."""
        parts = np.array([weight * batch.rewards[index] for index, weight in enumerate(self.weights) if weight])
        parts = parts.reshape(-1, len(batch.rewards[0]))
        return np.where(np.isnan(parts).all(0), np.nan, np.nansum(parts, 0))

    def score(
        self,
        groups: list[Any],
        ks: list[int],
        datasets: list[Any] | None = None,
        ids: list[str] | None = None,
        texts: list[list[str]] | None = None,
    ) -> dict[str, Any] | None:
        """Score each prompt's group of rewards. With ``ids``, the outcomes are kept, and a sample of any ``texts``."""
        if not groups:
            return None
        if not ids:
            texts = None
        rewards = np.array(groups)
        return score_rollouts(
            passing.fill_missing(rewards),
            prompt_ids=ids,
            k=ks,
            passed=passing.passes(rewards, self.threshold),
            datasets=datasets,
            keep_outcomes=bool(ids),
            completions=texts,
        )


def _checked_threshold(threshold: object) -> float | None:
    if threshold is None:
        return None
    if not isinstance(threshold, Real) or isinstance(threshold, bool) or math.isnan(threshold):
        raise ValueError(f"threshold must be a number, got {threshold!r}")
    return float(threshold)


def _weights(trainer: Any, reward: Any, threshold: float | None) -> list[float]:
    names = trainer.reward_func_names
    if reward is not None:
        functions = zip(names, trainer.reward_funcs, strict=True)
        chosen = [float(reward is function or reward == name) for name, function in functions]
        if sum(chosen) != 1:
            raise ValueError(f"{option('reward', reward)} must be exactly one of the trainer's: {', '.join(names)}")
        return chosen
    if len(names) == 1:
        return [1.0]
    if threshold is None:
        return []
    return list(trainer.reward_weights.tolist())
