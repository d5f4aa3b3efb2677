"""Let a resumed optimizer follow a config that has changed, as after PBT or a fork.

Loading an optimizer brings back the learning rate too. That is right for what a schedule has done to it, and wrong for
what the config says. So each checkpoint has the values that its attempt began with, and those that differ now win.
"""

from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim.lr_scheduler import LambdaLR

from raytrack._log import logger

Groups = list[dict[str, Any]]
_configured: WeakKeyDictionary[Any, Groups] = WeakKeyDictionary()


def note(optimizer: Any) -> None:
    """Remember the settings that the config gave an optimizer. Call it before anything is loaded or trained."""
    _configured.setdefault(optimizer, [_settings_of(group) for group in optimizer.param_groups])


def configured(optimizer: Any) -> Groups:
    """Return what ``note`` remembered of each parameter group."""
    return _configured.get(optimizer, [])


def _settings_of(group: dict[str, Any]) -> dict[str, Any]:
    """Return a group's numeric settings, with the learning rate as it was before any schedule."""
    unscheduled = {**group, "lr": group.get("initial_lr", group.get("lr"))}
    settings = {}
    for name, value in unscheduled.items():
        number = _as_floats(value)
        if number is not None:
            settings[name] = number
    return settings


def _as_floats(value: Any) -> float | tuple[float, ...] | None:
    if isinstance(value, tuple) and all(isinstance(item, int | float) for item in value):
        return tuple(map(float, value))
    if isinstance(value, bool):
        return None
    if isinstance(value, int | float) or (isinstance(value, torch.Tensor) and value.ndim == 0):
        return float(value)
    return None


def follow_config(optimizer: Any, before: Groups, schedulers: Iterable[Any]) -> None:
    """Apply each setting that the config has changed since ``before``. Call it after the load.

    The learning rate keeps its place in its schedule.
    """
    its_schedulers = _schedulers_of(optimizer, schedulers)
    changes = set()
    groups = zip(optimizer.param_groups, before, configured(optimizer), strict=False)
    for index, (group, old, new) in enumerate(groups):
        changed = [name for name in new if old.get(name, new[name]) != new[name]]
        for name in changed:
            changes.add(f"{name}={new[name]} in place of {old[name]}")
            value = new[name]
            if name == "lr":
                value = _rebase_schedule(group, index, old[name], new[name], its_schedulers)
            if isinstance(group.get(name), torch.Tensor):
                group[name].fill_(value)
            else:
                group[name] = value
    if changes:
        logger.info(f"The optimizer resumes with the config's {', '.join(sorted(changes))}.")


def _schedulers_of(optimizer: Any, candidates: Iterable[Any]) -> list[Any]:
    """Find this optimizer's schedulers, including those inside a chain or a sequence."""
    schedulers = [candidate for candidate in candidates if getattr(candidate, "optimizer", None) is not None]
    for scheduler in schedulers:  # The list grows as it is walked, so any depth is reached.
        schedulers += getattr(scheduler, "_schedulers", ())
    return [scheduler for scheduler in schedulers if scheduler.optimizer.param_groups is optimizer.param_groups]


def _rebase_schedule(group: dict[str, Any], index: int, old: float, new: float, schedulers: list[Any]) -> float:
    """Give the schedulers a new base rate for one group, and return the group's rate at this point of the schedule."""
    rate = new
    if old:
        rate = new * (float(group["lr"]) / old)
    for scheduler in schedulers:
        if hasattr(scheduler, "base_lrs"):
            scheduler.base_lrs[index] = new
    if len(schedulers) == 1 and isinstance(schedulers[0], LambdaLR):
        rate = new * schedulers[0].lr_lambdas[index](schedulers[0].last_epoch)
    for scheduler in schedulers:
        if hasattr(scheduler, "_last_lr"):  # What get_last_lr gives, and so what a trainer logs.
            scheduler._last_lr[index] = rate
    return rate
