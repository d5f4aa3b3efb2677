"""Save and load the reference model that ``sync_ref_model`` changes during training, which TRL does not save."""

import os
from typing import Any

import torch

from raytrack._log import logger
from raytrack.state.objects import local

_FILE = "reference_model.pt"


class ReferenceModel:
    """Does nothing for a trainer whose reference model stays as it is. Every rank calls ``save`` and ``load``."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def load(self, folder: str | None) -> None:
        model = self._changing_model()
        if model is None or not folder:
            return
        path = self._path_in(folder)
        if not os.path.exists(path):
            logger.warning(
                f"The checkpoint has no {os.path.basename(path)}, so the reference model that sync_ref_model changes "
                "starts again from its first weights."
            )
            return
        saved = torch.load(path, map_location="cpu")
        if self._is_sharded():
            for name, shard in _shards(model).items():
                shard.copy_(saved[name])
        else:
            model.load_state_dict(saved)

    def save(self, folder: str) -> None:
        model = self._changing_model()
        if model is None:
            return
        if self._is_sharded():
            os.makedirs(folder, exist_ok=True)
            torch.save(_shards(model), self._path_in(folder))
        elif self._trainer.args.process_index == 0:
            torch.save(model.state_dict(), self._path_in(folder))

    def _changing_model(self) -> Any:
        if not getattr(self._trainer.args, "sync_ref_model", False):
            return None
        return self._trainer.ref_model

    def _is_sharded(self) -> bool:
        trainer = self._trainer
        if trainer.is_deepspeed_enabled:
            return bool(trainer.accelerator.state.deepspeed_plugin.zero_stage == 3)
        return bool(trainer.is_fsdp_enabled)

    def _path_in(self, folder: str) -> str:
        if not self._is_sharded():
            return os.path.join(folder, _FILE)
        args = self._trainer.args
        return os.path.join(folder, f"reference_model_rank_{args.process_index}_of_{args.world_size}.pt")


def _shards(model: Any) -> dict[str, torch.Tensor]:
    """Return this rank's piece of each parameter. ZeRO-3 keeps that in an attribute."""
    shards = {}
    for name, parameter in model.named_parameters():
        shard = local(getattr(parameter, "ds_tensor", parameter))
        shards[name] = shard.detach()  # That drops DeepSpeed's attributes, which torch.load would refuse.
    return shards
