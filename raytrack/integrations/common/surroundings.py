"""What an integration asks about where it runs: in a trial or not, under a command or not, and with which ranks."""

import sys
from collections.abc import Iterable
from importlib.metadata import version
from typing import Any, TypeVar

from raytrack._log import logger
from raytrack._ranks import gather
from raytrack.session import loop
from raytrack.session.prompts import check_period

T = TypeVar("T")
_RAYS_REPORTERS = ("RayTrainReportCallback", "TuneReportCheckpointCallback")


def in_ray(save_every: float | str | None) -> bool:
    """Whether there is a trial or a Ray trainer to report to. A bad period is refused either way."""
    check_period("save_every", save_every)
    return loop.current().in_ray


def is_command() -> bool:
    """Whether this is a program that a command's trial has started."""
    return loop.current().command_trial is not None


def from_all_ranks(value: T) -> list[T]:
    """Return each rank's value, in the order of the ranks. Every rank must call it."""
    return gather(loop.current().ranks(), value)


def from_rank_zero(value: T) -> T:
    """Return rank 0's value. Every rank must call it."""
    return from_all_ranks(value)[0]


def active_wandb_run() -> Any:
    return getattr(sys.modules.get("wandb"), "run", None)


def require(owner: object, names: Iterable[str], library: str, tested: str) -> None:
    """Refuse a version of ``library`` in which ``owner``, an object or a class, lacks one of these attributes."""
    missing = [name for name in names if not hasattr(owner, name)]
    if not missing:
        return
    kind = type(owner)
    if isinstance(owner, type):
        kind = owner
    problem = (
        f"raytrack needs {kind.__name__}.{missing[0]}, which {library} {version(library)} does not have. "
        f"It is tested with {library} {tested}."
    )
    if is_command():
        loop.current().refuse(problem)
    raise RuntimeError(problem)


def option(name: str, value: object) -> str:
    """Spell an option of ``fit`` as this user gives it: as an argument, or as a flag of ``raytrack sweep``."""
    if is_command():
        return f"--{name} {value}"
    return f"{name}={value!r}"


def announce_set_aside(setting: str, why: str) -> None:
    """Tell the user, on rank 0, that a setting of theirs does not hold in a trial."""
    ranks = loop.current().ranks()
    if ranks is None or ranks.rank == 0:
        logger.info(f"{setting} is set aside in a trial, as {why}.")


def without_other_reporters(callbacks: Iterable[T]) -> list[T]:
    """Return the callbacks without Ray's own, which would report each step again.

    A command's script cannot drop them, so this does. Any other user is asked to.
    """
    kept = []
    for callback in callbacks:
        name = _name_as_rays_reporter(callback)
        if name is None:
            kept.append(callback)
        elif is_command():
            announce_set_aside(name, "raytrack reports each step and checkpoint")
        else:
            loop.current().refuse(
                f"fit reports each step and checkpoint itself; remove {name} from the trainer's callbacks"
            )
    return kept


def _name_as_rays_reporter(callback: object) -> str | None:
    for kind in type(callback).__mro__:
        if kind.__name__ in _RAYS_REPORTERS:
            return kind.__name__
    return None
