"""Put a sweep's settings in a form that is the same in every process, for ``rules.py`` to compare.

Each session stores these descriptions of its scheduler and its stopper, so they must not change.
"""

import re
import zlib
from dataclasses import fields, is_dataclass
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np
from ray.tune import Stopper
from ray.tune.schedulers import TrialScheduler
from ray.tune.search.sample import Domain
from ray.tune.stopper import FunctionStopper

from raytrack._ray import search, trials
from raytrack.engine.rows import Row
from raytrack.metrics.shape import flatten, is_plain
from raytrack.tune.schedulers.passk import PassKScheduler

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def describe_space(space: Row) -> dict[str, str]:
    """Give each distribution, grid and constant of a search space as text, by its flat name."""
    return {name: _as_text(value) for name, value in flatten(space).items()}


def _as_text(value: Any) -> str:
    if isinstance(value, Domain):
        return f"tune.{type(value).__name__}{value.domain_str}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_as_text, value))}]"
    if isinstance(value, dict):
        return str(sorted(describe_space(value).items()))
    if is_plain(value) or repr_shows_all(value):
        return _ADDRESS.sub("", repr(value))
    return f"a {type(value).__name__}"


def objects_in(space: Row) -> list[str]:
    """Name the constants that are objects. Ray has put a placeholder in the place of each."""
    names = []
    for name, value in flatten(space).items():
        if isinstance(value, tuple) and len(value) == 2 and value[0] == trials.PLACEHOLDERS[0]:
            names.append(name)
    return names


def repr_shows_all(value: Any) -> bool:
    """Whether an object's ``repr`` shows all of it, and is the same in every process."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf" and value.size <= 1000
    if is_dataclass(value) and not isinstance(value, type):
        parts = [getattr(value, field.name, None) for field in fields(value)]
        return " at 0x" not in repr(value) and all(is_plain(part) or repr_shows_all(part) for part in parts)
    return isinstance(value, Enum | PurePath | np.number | np.bool_) and " at 0x" not in repr(value)


def describe_scheduler(scheduler: TrialScheduler) -> Row:
    name = type(scheduler).__name__
    if isinstance(scheduler, PassKScheduler):
        return {"name": name, **scheduler.describe()}
    return {"name": name, **search.max_t_of(scheduler)}


def describe_stopper(stopper: Stopper) -> str:
    """Describe a stopper that has seen nothing yet, by its class, its plain fields and its function."""
    return ", ".join(map(_describe_part, search.stoppers_in(stopper)))


def limits_of_stopper(stopper: Stopper) -> list[tuple[str, float | None]]:
    """List each part's class and time budget. Only those can be compared with a stopper that has been in use."""
    return [(type(part).__name__, search.limit_of(part)) for part in search.stoppers_in(stopper)]


def _describe_part(stopper: Stopper) -> str:
    plain = {name: value for name, value in vars(stopper).items() if isinstance(value, int | float | str)}
    if isinstance(stopper, FunctionStopper):
        for value in vars(stopper).values():
            if hasattr(value, "__code__"):
                plain["function"] = _checksum(value)
    return f"{type(stopper).__name__}{plain}"


def _checksum(function: Any) -> int:
    """Sum up a function's code, and the plain values in its text and its closure."""
    code = function.__code__
    held = [cell.cell_contents for cell in function.__closure__ or ()]
    constants = [value for value in (*code.co_consts, *held) if isinstance(value, int | float | str)]
    return zlib.crc32(code.co_code + ascii(constants).encode())
