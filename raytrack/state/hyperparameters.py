"""Lets a resumed optimizer follow a config that has changed, as after PBT or a fork.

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
    """Call it before anything is loaded or trained."""
    groups = [{**group, "lr": group.get("initial_lr", group.get("lr"))} for group in optimizer.param_groups]
    numbers = [{key: _plain(value) for key, value in group.items()} for group in groups]
    _configured.setdefault(optimizer, [{key: one for key, one in each.items() if one is not None} for each in numbers])


def configured(optimizer: Any) -> Groups:
    return _configured.get(optimizer, [])


def _plain(value: Any) -> Any:
    if isinstance(value, tuple) and all(isinstance(one, int | float) for one in value):
        return tuple(map(float, value))
    is_number = isinstance(value, int | float) or (isinstance(value, torch.Tensor) and value.ndim == 0)
    return float(value) if is_number and not isinstance(value, bool) else None


def follow_config(optimizer: Any, before: Groups, schedulers: Iterable[Any]) -> None:
    """Call it after the load. The learning rate keeps its place in its schedule."""
    schedulers, changes = [one for one in schedulers if getattr(one, "optimizer", None) is not None], set()
    for one in schedulers:
        schedulers += getattr(one, "_schedulers", ())
    schedulers = [one for one in schedulers if one.optimizer.param_groups is optimizer.param_groups]
    for at, (group, old, new) in enumerate(zip(optimizer.param_groups, before, configured(optimizer), strict=False)):
        for key in [key for key in new if old.get(key, new[key]) != new[key]]:
            changes.add(f"{key}={new[key]} in place of {old[key]}")
            value = _rate(group, at, old[key], new[key], schedulers) if key == "lr" else new[key]
            group[key] = group[key].fill_(value) if isinstance(group.get(key), torch.Tensor) else value
    if changes:
        logger.info(f"The optimizer resumes with the config's {', '.join(sorted(changes))}.")


def _rate(group: dict[str, Any], at: int, old: float, new: float, schedulers: list[Any]) -> float:
    rate = new * (float(group["lr"]) / old) if old else new
    for one in schedulers:
        if hasattr(one, "base_lrs"):
            one.base_lrs[at] = new
    if len(schedulers) == 1 and isinstance(schedulers[0], LambdaLR):
        rate = new * schedulers[0].lr_lambdas[at](schedulers[0].last_epoch)
    for one in schedulers:
        if hasattr(one, "_last_lr"):  # What get_last_lr gives, and so what a trainer logs.
            one._last_lr[at] = rate
    return rate
