"""Mark a metric to be combined across ranks by ``session.report``.

An unmarked value is taken from the lowest rank that reports it. A CUDA tensor is copied as it is now, without
waiting for the GPU. A masked value is left out.

>>> from raytrack import reduce, session
>>> session.report({"loss": reduce.mean(0.5, weight=120), "tokens": reduce.sum(120)})
{'loss': 0.5, 'tokens': 120}
"""

import builtins
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from raytrack.metrics.later import is_tensor, now_or_later
from raytrack.metrics.plain import to_numpy
from raytrack.passk.completions import as_texts
from raytrack.passk.grouping import per_rollout, refuse_repeated_rows, rewards_and_passes
from raytrack.passk.scoring import score_rollouts

__all__ = ["max", "mean", "min", "rollouts", "sum"]


@dataclass(frozen=True)
class _Share:
    """One rank's part of a metric. All ranks must agree on ``how`` and ``options``."""

    how: str
    part: Any
    options: Any = None


def mean(value: Any, weight: Any = 1) -> Any:
    """The mean over ranks.

    Args:
        value: This rank's number, or a tensor of one element.
        weight: This rank's weight, such as its tokens.
    """
    return now_or_later(_mean_share, _single(value), _single(weight))


def sum(value: Any) -> Any:
    """The sum over ranks.

    Args:
        value: This rank's number, or a tensor of one element.
    """
    return now_or_later(_share, "sum", _single(value))


def min(value: Any) -> Any:
    """The least over ranks.

    Args:
        value: This rank's number, or a tensor of one element.
    """
    return now_or_later(_share, "min", _single(value))


def max(value: Any) -> Any:
    """The greatest over ranks.

    Args:
        value: This rank's number, or a tensor of one element.
    """
    return now_or_later(_share, "max", _single(value))


def rollouts(
    rewards: Any,
    *,
    prompt_ids: Any,
    k: int | Iterable[int] | None = None,
    passed: Any = None,
    rollout_ids: Any = None,
    datasets: Any = None,
    keep_outcomes: bool = False,
    completions: Any = None,
) -> Any:
    """``score_rollouts`` over the rollouts of all ranks.

    Args:
        rewards: This rank's: flat, or with a row for each prompt.
        prompt_ids: Which prompt each answers. An id means the same prompt on every rank.
        k: As for ``score_rollouts``.
        passed: As for ``score_rollouts``.
        rollout_ids: A pair of prompt id and rollout id that a lower rank has too is left out, which removes a sampler's
            padding.
        datasets: As for ``score_rollouts``.
        keep_outcomes: As for ``score_rollouts``.
        completions: As for ``score_rollouts``.
    """
    if isinstance(k, Iterable):
        k = list(k)
    options = {"k": k, "keep_outcomes": keep_outcomes}
    return now_or_later(
        partial(_rollouts_share, options), rewards, passed, prompt_ids, rollout_ids, datasets, completions
    )


def _share(how: str, value: Any) -> _Share:
    return _Share(how, _number(value))


def _mean_share(value: Any, weight: Any) -> _Share:
    value = _number(value)
    weight = _number(weight)
    if weight is not None and not weight >= 0:
        raise ValueError(f"weight must not be negative, got {weight!r}")
    if value is None or weight is None:
        return _Share("mean", None)
    return _Share("mean", (value, weight))


def _rollouts_share(
    options: Any, rewards: Any, passed: Any, prompt_ids: Any, rollout_ids: Any, datasets: Any, completions: Any
) -> _Share:
    columns, sizes, masked = rewards_and_passes(rewards, passed)
    total = columns["rewards"].size
    if rollout_ids is None:
        refuse_repeated_rows(prompt_ids, datasets, total, sizes)
    for name, labels in (("prompt_ids", prompt_ids), ("rollout_ids", rollout_ids), ("datasets", datasets)):
        if labels is not None:
            columns[name] = per_rollout(name, labels, total, sizes)
    if completions is not None:
        columns["completions"] = as_texts(completions, total, sizes)
    unmasked = {name: column[~masked] for name, column in columns.items()}
    return _Share("rollouts", unmasked, (options, list(columns)))  # The ranks must have the same columns too.


def _single(value: Any) -> Any:
    """Refuse a tensor of several numbers now, where it was given. Its size is known without waiting for the GPU."""
    if is_tensor(value) and math.prod(value.shape) != 1:
        raise ValueError(f"only one number can be reduced over ranks, got a tensor of shape {tuple(value.shape)}")
    return value


def _number(value: Any) -> Any:
    if type(value) in (int, float):
        return value
    array = to_numpy(value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise ValueError(f"only one number can be reduced over ranks, got {value!r:.80}")
    if np.ma.isMaskedArray(value) and np.ma.is_masked(value):
        return None
    return array.item()


def combine(values: list[Any], name: str = "") -> Any:
    """Make one value of those that the ranks reported under ``name``."""
    first = values[0]
    if any(isinstance(value, _Share) for value in values):
        if not _are_marked_alike(values):
            raise ValueError(f"the ranks disagree on how to reduce {name!r}; mark it the same way on each")
        return _reduced(first, [value.part for value in values])
    if isinstance(first, dict):
        return _combine_dicts([value for value in values if isinstance(value, dict)], name)
    if isinstance(first, list | tuple) and any(isinstance(item, _Share | dict | list | tuple) for item in first):
        rows = [value for value in values if isinstance(value, list | tuple)]
        items = []
        for index in range(len(first)):
            column = [row[index] for row in rows if index < len(row)]
            items.append(combine(column, f"{name}/{index}"))
        return type(first)(items)
    return first


def _are_marked_alike(values: list[Any]) -> bool:
    first = values[0]
    for value in values:
        if not isinstance(value, _Share) or (value.how, value.options) != (first.how, first.options):
            return False
    return True


def _combine_dicts(groups: list[dict[Any, Any]], name: str) -> dict[Any, Any]:
    by_key: dict[Any, list[Any]] = {}
    for group in groups:
        for key, value in group.items():
            by_key.setdefault(key, []).append(value)
    return {key: combine(values, f"{name}/{key}".lstrip("/")) for key, values in by_key.items()}


def _reduced(share: _Share, parts: list[Any]) -> Any:
    if share.how == "rollouts":
        options, _ = share.options
        return _scored(parts, options)
    parts = [part for part in parts if part is not None]
    if not parts:
        return None
    if share.how == "mean":
        return _weighted_mean(parts)
    return getattr(np, share.how)(parts).item()


def _weighted_mean(parts: list[tuple[float, float]]) -> float:
    total = builtins.sum(weight for _, weight in parts)
    if not total:
        return math.nan
    return builtins.sum(value * weight for value, weight in parts if weight) / total


def _scored(parts: list[dict[str, np.ndarray]], options: dict[str, Any]) -> dict[str, Any]:
    filled = [part for part in parts if part["rewards"].size] or parts
    if "rollout_ids" in parts[0]:
        filled = _without_padding(filled)
    columns: dict[str, Any] = {}
    for name in parts[0]:
        columns[name] = _joined([part[name] for part in filled])
    return score_rollouts(**options, **columns)


def _without_padding(parts: list[dict[str, np.ndarray]]) -> list[dict[str, np.ndarray]]:
    """Leave out the rollouts that a lower rank has too.

    A sampler evens out the ranks with another rank's prompts. Those are rolled out anew, so their rewards differ.
    """
    seen: set[tuple[Any, ...]] = set()
    kept = []
    for part in parts:
        columns = (part[name].tolist() for name in ("datasets", "prompt_ids", "rollout_ids") if name in part)
        ids = list(zip(*columns, strict=True))
        fresh = np.array([identity not in seen for identity in ids], bool)
        seen.update(ids)
        kept.append({name: column[fresh] for name, column in part.items()})
    return kept


def _joined(columns: list[np.ndarray]) -> np.ndarray:
    if len({column.dtype for column in columns}) > 1:
        # numpy would join signed and unsigned ids as floats, and numbers and strings as strings.
        return np.concatenate(columns, dtype=object)
    return np.concatenate(columns)
