"""Grouped validation: rewards in, a dict to report out."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from raytrack.metrics.checks import whole_number
from raytrack.passk.completions import as_texts, sample
from raytrack.passk.estimators import pass_at_k
from raytrack.passk.grouping import Prompts, group
from raytrack.passk.intervals import interval, rollout_error
from raytrack.passk.outcomes import KEY, Outcomes, storable_ids


def score_rollouts(
    rewards: Any,
    *,
    prompt_ids: Any = None,
    rollouts_per_prompt: int | None = None,
    k: int | Iterable[int] | None = None,
    passed: Any = None,
    rollout_ids: Any = None,
    datasets: Any = None,
    keep_outcomes: bool = False,
    completions: Any = None,
) -> dict[str, Any]:
    """Score several rollouts of each prompt. Input that cannot be scored is a ``ValueError``.

    - ``accuracy`` is the mean reward.
    - ``pass@1`` and each ``pass@<k>`` are unbiased estimates, averaged over the prompts. ``pass_k`` is the one for the
      largest ``k``.
    - ``pass_k_low`` and ``pass_k_high`` are its 95% interval for unseen prompts, by Wilson's method.
    - ``pass_k_se`` and ``accuracy_se`` are standard errors on these same prompts. They err high with fewer than 2k
      rollouts.
    - ``prompts`` and ``rollouts`` are the counts behind them.

    Args:
        rewards: A list, array or tensor: flat, or with a row for each prompt. Masked ones are left out.
        prompt_ids: Which prompt each rollout answers, in any order.
        rollouts_per_prompt: The size of the contiguous groups, where there are no ids.
        k: One or several. Defaults to the size of the smallest group.
        passed: Which rollouts count. Needed unless rewards are booleans, or -1, 0 and 1, of which 1 passes.
        rollout_ids: A repeated pair of prompt id and rollout id counts once, which removes padding. Its
            rewards must agree.
        datasets: The dataset of each rollout. Adds the groups ``datasets``, ``pooled`` and ``macro``.
        keep_outcomes: Add the entry ``outcomes``, with each prompt's counts. ``TrackingCallback`` takes it out of the
            report and stores it, for ``Experiment.outcomes`` and ``compare``.
        completions: The rollouts' texts, shaped as the rewards. It implies ``keep_outcomes``. A passing and a failing
            one of each prompt are kept, of as many prompts as fit in 160 kB, for ``Experiment.completions``.

    >>> scores = score_rollouts([0, 1, 0, 0, 0, 0, 0, 0], rollouts_per_prompt=4)
    >>> scores["accuracy"], scores["pass_k"]
    (0.125, 0.5)
    """
    prompts = group(rewards, prompt_ids, rollouts_per_prompt, passed, rollout_ids, datasets)
    ks = _ks(k, prompts)
    scores = _scores(prompts, np.ones(len(prompts.n), bool), ks)
    if datasets is not None:
        scores |= _dataset_groups(prompts, ks, scores)
    if keep_outcomes or completions is not None:
        scores[KEY] = _outcomes(prompts, completions)
    return scores


def _dataset_groups(prompts: Prompts, ks: list[int], overall: dict[str, Any]) -> dict[str, Any]:
    """Score each dataset alone. ``pooled`` weighs the prompts equally, and ``macro`` the datasets."""
    by_dataset = {}
    for code in np.unique(prompts.dataset):
        by_dataset[str(prompts.dataset_names[code])] = _scores(prompts, prompts.dataset == code, ks)
    pooled = {}
    macro = {}
    for name in ["accuracy", "pass_k", *(f"pass@{k}" for k in ks)]:
        pooled[name] = overall[name]
        macro[name] = math.fsum(scores[name] for scores in by_dataset.values()) / len(by_dataset)
    return {"pooled": pooled, "macro": macro, "datasets": by_dataset}


def _outcomes(prompts: Prompts, completions: Any) -> Outcomes:
    datasets = []
    if prompts.dataset_names:
        datasets = [prompts.dataset_names[code] for code in prompts.dataset]
    ids = storable_ids([prompts.ids[code] for code in prompts.label], datasets)
    if completions is None:
        return Outcomes(ids, prompts.n, prompts.c)
    rollouts = prompts.rollouts
    texts = as_texts(completions, rollouts.total, rollouts.sizes)[rollouts.index]
    return Outcomes(ids, prompts.n, prompts.c, sample(ids, rollouts.prompt, rollouts.passed, texts))


def _ks(k: Any, prompts: Prompts) -> list[int]:
    """Check ``k``, and return each k to estimate for, in order and from 1."""
    smallest = int(prompts.n.argmin())
    if k is None:
        k = prompts.n[smallest]
    if hasattr(k, "tolist"):
        k = k.tolist()
    if not isinstance(k, Iterable):
        k = [k]
    asked = [whole_number("k", number) for number in k]
    if not asked:
        raise ValueError("k is empty; give one or more, or leave it out for the group size")
    if prompts.n[smallest] < max(asked):
        raise ValueError(
            f"{prompts.describe(smallest)} has {prompts.n[smallest]} rollouts, fewer than k={max(asked)}; "
            "draw more or lower k"
        )
    return sorted({1, *asked})


def _scores(prompts: Prompts, chosen: np.ndarray, ks: list[int]) -> dict[str, Any]:
    """Score the prompts that the mask ``chosen`` selects."""
    n = prompts.n[chosen]
    c = prompts.c[chosen]
    reward = prompts.reward[chosen]
    # Summing in one order makes the result the same to the last bit however the rollouts were sharded.
    order = np.argsort(n * (int(c.max()) + 1) + c)
    estimates = {k: pass_at_k(n[order], c[order], k) for k in ks}
    k = ks[-1]
    rollouts = int(n.sum())
    low, high = interval(estimates[k], n[order], k)
    if n.min() > 1:
        centre = reward / n
        correction = n / (n - 1)
    else:  # With one rollout a prompt, the spread between prompts has to stand in for the spread within each.
        centre = reward.sum() / rollouts
        correction = 1
    spread = (prompts.squared_reward[chosen] - 2 * centre * reward + n * centre**2) * correction
    return {
        "accuracy": float(np.sort(reward).sum()) / rollouts,
        "accuracy_se": math.sqrt(max(float(np.sort(spread).sum()), 0.0)) / rollouts,
        "pass_k": float(estimates[k].mean()),
        "pass_k_low": low,
        "pass_k_high": high,
        "pass_k_se": rollout_error(estimates[k], n[order], c[order], k),
        "k": k,
        **{f"pass@{k}": float(values.mean()) for k, values in estimates.items()},
        "prompts": len(n),
        "rollouts": rollouts,
    }
