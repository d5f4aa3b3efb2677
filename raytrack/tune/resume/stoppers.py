"""Tell whether a resume has been given another stopper. ``Settings`` asks, and each session stores the description."""

import zlib
from typing import Any

from ray.tune import Stopper
from ray.tune.stopper import FunctionStopper

from raytrack._ray import search


def describe(stopper: Stopper) -> str:
    """Describe a stopper that has seen nothing yet, by its class, its plain fields and its function."""
    return ", ".join(map(_describe_part, search.stoppers_in(stopper)))


def limits(stopper: Stopper) -> list[tuple[str, float | None]]:
    """List each part's class and time budget. Only those can be compared with a stopper that has been in use."""
    return [(type(part).__name__, search.limit_of(part)) for part in search.stoppers_in(stopper)]


def _describe_part(stopper: Stopper) -> str:
    fields = {name: value for name, value in vars(stopper).items() if isinstance(value, int | float | str)}
    if isinstance(stopper, FunctionStopper):
        for value in vars(stopper).values():
            if hasattr(value, "__code__"):
                fields["function"] = _checksum(value)
    return f"{type(stopper).__name__}{fields}"


def _checksum(function: Any) -> int:
    """Sum up a function's code, and the plain values in its text and its closure."""
    code = function.__code__
    held = [cell.cell_contents for cell in function.__closure__ or ()]
    constants = [value for value in (*code.co_consts, *held) if isinstance(value, int | float | str)]
    return zlib.crc32(code.co_code + ascii(constants).encode())
