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
        each = {
            str(prompts.dataset_names[code]): _scores(prompts, prompts.dataset == code, ks)
            for code in np.unique(prompts.dataset)
        }
        means = ["accuracy", "pass_k", *(f"pass@{k}" for k in ks)]
        scores["pooled"] = {name: scores[name] for name in means}
        scores["macro"] = {name: math.fsum(one[name] for one in each.values()) / len(each) for name in means}
        scores["datasets"] = each
    if keep_outcomes or completions is not None:
        names = [prompts.dataset_names[code] for code in prompts.dataset] if datasets is not None else []
        ids, own, kept = storable_ids([prompts.ids[code] for code in prompts.label], names), prompts.rollouts, None
        if completions is not None:
            kept = sample(ids, own.prompt, own.passed, as_texts(completions, own.total, own.sizes)[own.at])
        scores[KEY] = Outcomes(ids, prompts.n, prompts.c, kept)
    return scores


def _ks(k: Any, prompts: Prompts) -> list[int]:
    smallest = int(prompts.n.argmin())
    if k is None:
        k = prompts.n[smallest]
    k = k.tolist() if hasattr(k, "tolist") else k
    asked = [whole_number("k", one) for one in (k if isinstance(k, Iterable) else [k])]
    if not asked:
        raise ValueError("k is empty; give one or more, or leave it out for the group size")
    if prompts.n[smallest] < max(asked):
        raise ValueError(
            f"{prompts.describe(smallest)} has {prompts.n[smallest]} rollouts, fewer than k={max(asked)}; "
            "draw more or lower k"
        )
    return sorted({1, *asked})


def _scores(prompts: Prompts, chosen: np.ndarray, ks: list[int]) -> dict[str, Any]:
    n, c, reward = prompts.n[chosen], prompts.c[chosen], prompts.reward[chosen]
    # Summing in one order makes the result the same to the last bit however the rollouts were sharded.
    order = np.argsort(n * (int(c.max()) + 1) + c)
    estimates = {k: pass_at_k(n[order], c[order], k) for k in ks}
    k, rollouts = ks[-1], int(n.sum())
    low, high = interval(estimates[k], n[order], k)
    # With one rollout a prompt, the spread between prompts has to stand in for the spread within each.
    centre, repeats = (reward / n, n / (n - 1)) if n.min() > 1 else (reward.sum() / rollouts, 1)
    spread = (prompts.squared_reward[chosen] - 2 * centre * reward + n * centre**2) * repeats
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
