"""How many rollouts of each prompt passed, on its way from a report to storage."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

KEY = "outcomes"


@dataclass(frozen=True, eq=False)
class Outcomes:
    """An entry for each prompt. The ids are all integers or all text."""

    prompt_ids: Sequence[int] | Sequence[str]
    n: np.ndarray
    passes: np.ndarray
    completions: bytes | None = None  # A sample, packed by ``completions.py``.

    def __repr__(self) -> str:
        return f"<outcomes of {len(self.n)} prompts, which only TrackingCallback stores>"


def storable_ids(ids: Sequence[Any], datasets: Sequence[Any] = ()) -> list[int] | list[str]:
    """Make the ids all integers or all text. Other or mixed types become their ``repr``, so 1 and "1" stay apart."""
    ids = [label.item() if isinstance(label, np.generic) else label for label in ids]
    if not datasets and all(isinstance(label, Integral) and -(2**63) <= int(label) < 2**63 for label in ids):
        return [int(label) for label in ids]
    names = ids
    if not all(isinstance(label, str) for label in ids):
        names = list(map(repr, ids))
    if datasets:
        names = [f"{dataset}/{name}" for dataset, name in zip(datasets, names, strict=True)]
    names = [name.encode(errors="backslashreplace").decode() for name in names]
    if len(set(names)) < len(names):
        raise ValueError("two prompts have ids that read the same, so their outcomes could not be told apart")
    return names


def take_outcomes(metrics: dict[Any, Any], prefix: str = "") -> dict[str, Outcomes]:
    """Remove them from ``metrics``, and return each under the name of the group that it was in, such as ``val``."""
    taken = {}
    holders = [(key, value) for key, value in metrics.items() if isinstance(value, Outcomes | dict | list | tuple)]
    for key, value in holders:
        if isinstance(value, Outcomes):
            group = f"{prefix}{key}".removesuffix(KEY).rstrip("/_")
            taken[group] = metrics.pop(key)
        elif isinstance(value, dict):
            taken |= take_outcomes(value, f"{prefix}{key}/")
        elif value and isinstance(value[0], dict):
            groups = {index: item for index, item in enumerate(value) if isinstance(item, dict)}
            taken |= take_outcomes(groups, f"{prefix}{key}/")
    return taken
