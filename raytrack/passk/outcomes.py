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
    """Ids of other or mixed types become their ``repr``, which keeps 1 and "1" apart."""
    ids = [one.item() if isinstance(one, np.generic) else one for one in ids]
    if not datasets and all(isinstance(one, Integral) and -(2**63) <= int(one) < 2**63 for one in ids):
        return [int(one) for one in ids]
    names = ids if all(isinstance(one, str) for one in ids) else list(map(repr, ids))
    if datasets:
        names = [f"{dataset}/{name}" for dataset, name in zip(datasets, names, strict=True)]
    names = [name.encode(errors="backslashreplace").decode() for name in names]
    if len(set(names)) < len(names):
        raise ValueError("two prompts have ids that read the same, so their outcomes could not be told apart")
    return names


def take_outcomes(metrics: dict[Any, Any], prefix: str = "") -> dict[str, Outcomes]:
    """Remove them from ``metrics``, and return each under the name of the group that it was in, such as ``val``."""
    found = {}
    for key, value in [pair for pair in metrics.items() if isinstance(pair[1], Outcomes | dict | list | tuple)]:
        if isinstance(value, Outcomes):
            found[f"{prefix}{key}".removesuffix(KEY).rstrip("/_")] = metrics.pop(key)
        elif isinstance(value, dict):
            found |= take_outcomes(value, f"{prefix}{key}/")
        elif value and isinstance(value[0], dict):
            groups = {at: item for at, item in enumerate(value) if isinstance(item, dict)}
            found |= take_outcomes(groups, f"{prefix}{key}/")
    return found
