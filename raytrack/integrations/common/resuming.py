"""The file that ``fit`` adds to a trainer's checkpoint, and the checks that it allows."""

import inspect
import os
from collections.abc import Iterable
from typing import Any

import torch

from raytrack.integrations.common.steps import from_all_ranks
from raytrack.state import fingerprints, hyperparameters, precision
from raytrack.state.objects import parameters

_FILE = "raytrack.pt"


def write(folder: str, rank: int, owners: dict[str, Any], **others: Any) -> None:
    """Every rank calls it. ``owners`` are the model and its optimizers, by name."""
    configured = {name: hyperparameters.configured(one) for name, one in owners.items()}
    ranks = from_all_ranks({"fingerprint": fingerprints.take(owners), "configured": configured, **others})
    if rank == 0:
        os.makedirs(folder, exist_ok=True)
        torch.save(ranks, os.path.join(folder, _FILE))


class Saved:
    """What ``write`` was given. A new rank gets rank 0's."""

    def __init__(self, folder: str, rank: int, checkpoint: str) -> None:
        self._ranks = torch.load(os.path.join(folder, _FILE), map_location="cpu", weights_only=False)
        self._checkpoint = checkpoint
        self.world = len(self._ranks)
        self.own: dict[str, Any] = self._ranks[rank if rank < self.world else 0]

    @staticmethod
    def is_in(folder: str) -> bool:
        return os.path.exists(os.path.join(folder, _FILE))

    def keep_precision(self, owners: dict[str, Any]) -> None:
        """Call it before the trainer loads the optimizers, so that their state is not rounded to the weights' type."""
        for name, samples in self.own["fingerprint"].items():
            if isinstance(owners.get(name), torch.optim.Optimizer):
                precision.keep_through_next_load(owners[name], samples)

    def check(self, owners: dict[str, Any]) -> None:
        """Every rank calls it, and all fail if one does."""
        if "optimizer" not in self.own["configured"]:  # It was saved with ``save_only_model``.
            owners = {name: owner for name, owner in owners.items() if name != "optimizer"}
        everyone = [one["fingerprint"] for one in self._ranks]
        found = fingerprints.differences(owners, self.own["fingerprint"], everyone)
        ranks = from_all_ranks(found)
        # FSDP1 shows each rank a flat piece of a parameter, and not where in it that piece lies.
        is_flat = any(type(one).__name__ == "FullyShardedDataParallel" for one in owners["model"].modules())
        if not (is_flat and len(ranks) != self.world):
            fingerprints.require_same(list(dict.fromkeys(name for each in ranks for name in each)), self._checkpoint)

    def follow_config(self, owners: dict[str, Any], schedulers: Iterable[Any]) -> None:
        for name, before in self.own["configured"].items():
            if before and name in owners:
                hyperparameters.follow_config(owners[name], before, schedulers)


class Configured:
    """A trial's optimizers and schedules as its config made them, for a start from a checkpoint that is not its own.

    Make it before that checkpoint is loaded, which brings back the settings of the run that wrote it.
    """

    def __init__(self, schedulers: Iterable[Any]) -> None:
        self._schedules = [(scheduler, _settings_of(scheduler)) for scheduler in schedulers]

    def restore(self, optimizers: Iterable[Any]) -> None:
        """The optimizers keep their state, and the schedules their place."""
        for scheduler, settings in self._schedules:
            vars(scheduler).update(settings)
        for optimizer in optimizers:
            loaded = _Groups(optimizer.param_groups)
            hyperparameters.note(loaded)
            schedulers = [scheduler for scheduler, _ in self._schedules]
            hyperparameters.follow_config(optimizer, hyperparameters.configured(loaded), schedulers)


class _Groups:
    """An optimizer's groups under another identity, since an optimizer is noted only once."""

    def __init__(self, param_groups: list[dict[str, Any]]) -> None:
        self.param_groups = param_groups


def _settings_of(scheduler: Any) -> dict[str, Any]:
    """What its constructor was given, such as ``gamma``."""
    names = inspect.signature(type(scheduler).__init__).parameters.keys() - {"optimizer", "last_epoch"}
    return {name: value for name, value in vars(scheduler).items() if name in names}


def unsaved_problem(names: list[str], advice: str) -> str:
    return f"the trainer's checkpoints would leave out {fingerprints.listed(names)}, which are trained. {advice}"


def outside(model: torch.nn.Module, optimizers: Iterable[Any]) -> list[str]:
    """The trained parameters that an optimizer has and the model has not."""
    own = set(map(id, model.parameters()))
    return [
        f"parameter {at} of the optimizer"
        for optimizer in optimizers
        for at, one in enumerate(parameters(optimizer))
        if isinstance(one, torch.nn.Parameter) and one.requires_grad and id(one) not in own
    ]
