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
from raytrack.engine.events import Started
from raytrack.engine.rows import Row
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


def changed_objects(run: TuneRun, space: Row) -> Iterator[Change]:
    """Compare the constant objects of the first trial that has begun with what they were then."""
    names = [name for name, value in flatten(space).items() if _stands_for_an_object(value)]
    if not names:
        return
    for trial in run.search.made.values():
        events = StoredTrial(trials.folder_of(trial)).all_events()
        starts = [event for event in events if isinstance(event, Started)]
        if starts:
            yield from _changes(names, flatten(starts[0].config), flatten(starts[-1].config), flatten(trial.config))
            return


def _changes(names: list[str], first: Row, latest: Row, current: Row) -> Iterator[Change]:
    """Compare a trial's config at its first start, at its latest, and as this resume has made it."""
    for name in names:
        if name not in latest or not _is_value(current.get(name)):
            continue
        before = repr(latest[name])
        now = repr(codec.loads(codec.dumps(current[name])))
        # A value that has changed between attempts is no constant: PBT mutates it.
        if before != now and before == repr(first.get(name)):
            yield Change(name, before, now)


def _stands_for_an_object(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and value[0] == trials.PLACEHOLDERS[0]


def _is_value(value: Any) -> bool:
    """Whether an object's ``repr`` shows all of it, and is the same in every process."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf" and value.size <= 1000
    if is_dataclass(value) and not isinstance(value, type):
        parts = [getattr(value, field.name, None) for field in fields(value)]
        return " at 0x" not in repr(value) and all(is_plain(part) or _is_value(part) for part in parts)
    return isinstance(value, Enum | PurePath | np.number | np.bool_) and " at 0x" not in repr(value)
