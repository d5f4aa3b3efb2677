"""Save and load the reference model that ``sync_ref_model`` changes during training, which TRL does not save."""

import os
from typing import Any

import torch

from raytrack._log import Once

_FILE = "reference_model.pt"


class ReferenceModel:
    """Does nothing for a trainer whose reference model stays as it is."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._once = Once()

    def load(self, folder: str | None) -> None:
        model = self._changing_model()
        if model is None or not folder:
            return
        path = os.path.join(folder, _FILE)
        if os.path.exists(path):
            model.load_state_dict(torch.load(path, map_location="cpu"))

    def save(self, folder: str) -> None:
        model = self._changing_model()
        if model is not None:
            torch.save(model.state_dict(), os.path.join(folder, _FILE))

    def _changing_model(self) -> Any:
        trainer = self._trainer
        if not getattr(trainer.args, "sync_ref_model", False):
            return None
        if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
            self._once.warn(
                "reference",
                "A resumed trial will differ from one that ran through, as sync_ref_model changes a reference model "
                "that is not saved under FSDP or DeepSpeed.",
            )
            return None
        return trainer.ref_model
