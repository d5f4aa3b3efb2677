"""Notice that a resume has changed an object in the config.

Ray keeps the first run's numbers and text, but gives every trial the resume's own objects. Only the journals still show
the old ones, as their ``repr``. So only an object whose ``repr`` is its value can be compared.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np

from raytrack._ray import trials
from raytrack.metrics import codec
from raytrack.metrics.shape import flatten, is_plain
from raytrack.results.stored_trial import StoredTrial
from raytrack.tune.run import TuneRun

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


@dataclass(frozen=True)
class Change:
    name: str
    before: str
    now: str


def shown(value: Any) -> str:
    """Give a constant as text that is the same in every process."""
    if is_plain(value) or _is_value(value):
        return _ADDRESS.sub("", repr(value))
    return f"a {type(value).__name__}"


def changed_objects(run: TuneRun) -> Iterator[Change]:
    """Compare the config of a trial that has begun with what it was then."""
    for trial in run.search.made.values():
        journalled = flatten(StoredTrial(trials.folder_of(trial)).state.config)
        if not journalled:
            continue
        for name, value in flatten(trial.config).items():
            if name not in journalled or not _is_value(value):
                continue
            before = repr(journalled[name])
            now = repr(codec.loads(codec.dumps(value)))
            if before != now:
                yield Change(name, before, now)
        return


def _is_value(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf" and value.size <= 1000
    if is_dataclass(value) and not isinstance(value, type):
        parts = [getattr(value, field.name, None) for field in fields(value)]
        return " at 0x" not in repr(value) and all(is_plain(part) or _is_value(part) for part in parts)
    return isinstance(value, Enum | PurePath | np.number | np.bool_) and " at 0x" not in repr(value)
