"""The file that ``fit`` adds to a trainer's checkpoint, and the checks that it allows."""

import inspect
import os
from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch

from raytrack.integrations.common.surroundings import from_all_ranks
from raytrack.state import fingerprints, hyperparameters, precision
from raytrack.state.objects import parameters

_FILE = "raytrack.pt"


def write(folder: str, rank: int, owners: dict[str, Any], **others: Any) -> None:
    """Add the file to a checkpoint. Every rank calls it. ``owners`` are the model and its optimizers, by name."""
    configured = {name: hyperparameters.configured(owner) for name, owner in owners.items()}
    ranks = from_all_ranks({"fingerprint": fingerprints.take(owners), "configured": configured, **others})
    if rank == 0:
        os.makedirs(folder, exist_ok=True)
        torch.save(ranks, os.path.join(folder, _FILE))


class Saved:
    """Reads that file. ``of_rank`` is what this rank gave ``write``, or what rank 0 did if this rank is new."""

    def __init__(self, folder: str, rank: int, checkpoint: str) -> None:
        self._ranks = torch.load(os.path.join(folder, _FILE), map_location="cpu", weights_only=False)
        self._checkpoint = checkpoint
        self.world = len(self._ranks)
        if rank >= self.world:
            rank = 0
        self.of_rank: dict[str, Any] = self._ranks[rank]

    @staticmethod
    def is_in(folder: str) -> bool:
        return os.path.exists(os.path.join(folder, _FILE))

    def has_optimizer(self) -> bool:
        """Whether it describes the optimizer. An older one does not, under DeepSpeed or with ``save_only_model``."""
        return "optimizer" in self.of_rank["configured"]

    def keep_precision(self, owners: dict[str, Any]) -> None:
        """Keep the optimizers' state from being rounded to the weights' type. Call it before they are loaded."""
        for name, samples in self.of_rank["fingerprint"].items():
            if isinstance(owners.get(name), torch.optim.Optimizer):
                precision.keep_through_next_load(owners[name], samples)

    def check(self, owners: dict[str, Any]) -> None:
        """Check that what was loaded is what was saved. Every rank calls it, and all fail if one does."""
        if not self.has_optimizer():
            owners = {name: owner for name, owner in owners.items() if name != "optimizer"}
        all_fingerprints = [record["fingerprint"] for record in self._ranks]
        differences = fingerprints.differences(owners, self.of_rank["fingerprint"], all_fingerprints)
        differences_by_rank = from_all_ranks(differences)
        if len(differences_by_rank) != self.world and _has_flat_pieces(owners):
            return
        names = dict.fromkeys(chain.from_iterable(differences_by_rank))
        fingerprints.require_same(list(names), self._checkpoint)

    def follow_config(self, owners: dict[str, Any], schedulers: Iterable[Any]) -> None:
        """Give the optimizers any hyperparameter that the config has changed since the save."""
        for name, before in self.of_rank["configured"].items():
            if before and name in owners:
                hyperparameters.follow_config(owners[name], before, schedulers)


def _has_flat_pieces(owners: dict[str, Any]) -> bool:
    """Whether it is DeepSpeed or FSDP1, which show each rank a flat piece of a parameter, and not where that lies."""
    if any(isinstance(owner, fingerprints.Shards) for owner in owners.values()):
        return True
    return any(type(module).__name__ == "FullyShardedDataParallel" for module in owners["model"].modules())


class Configured:
    """A trial's optimizers and schedules as its config made them, for a start from a checkpoint that is not its own.

    Make it before that checkpoint is loaded, which brings back the settings of the run that wrote it.
    """

    def __init__(self, schedulers: Iterable[Any]) -> None:
        self._schedules = [(scheduler, _settings_of(scheduler)) for scheduler in schedulers]

    def restore(self, optimizers: Iterable[Any]) -> None:
        """Put the config's settings back. The optimizers keep their state, and the schedules their place."""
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
    """Return what its constructor was given, such as ``gamma``."""
    names = inspect.signature(type(scheduler).__init__).parameters.keys() - {
        "optimizer",
        "last_epoch",
        "last_batch_iteration",
    }
    return {name: value for name, value in vars(scheduler).items() if name in names}


def unsaved_problem(names: list[str], advice: str) -> str:
    return f"the trainer's checkpoints would leave out {fingerprints.listed(names)}, which are trained. {advice}"


def outside(model: torch.nn.Module, optimizers: Iterable[Any]) -> list[str]:
    """Name the trained parameters that an optimizer has and the model has not."""
    in_model = set(map(id, model.parameters()))
    names = []
    for optimizer in optimizers:
        for index, parameter in enumerate(parameters(optimizer)):
            is_trained = isinstance(parameter, torch.nn.Parameter) and parameter.requires_grad
            if is_trained and id(parameter) not in in_model:
                names.append(f"parameter {index} of the optimizer")
    return names
