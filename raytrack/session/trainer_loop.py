"""The loop of a worker in a plain Ray trainer, such as a ``TorchTrainer`` that is not under ``as_trainable``."""

import tempfile
from typing import Any, Protocol

from raytrack._log import Once
from raytrack._ranks import Ranks
from raytrack.engine.mailbox import Note
from raytrack.session import checkpoints
from raytrack.session.base_loop import Loop
from raytrack.session.checkpoints import Save
from raytrack.store.folder import Folder

_once = Once()


class Trainer(Protocol):
    """Ray Train's side of a worker: see ``_ray/sessions.py``."""

    plan: Any

    def checkpoint(self) -> Any: ...

    def send(self, metrics: dict[str, Any], checkpoint: Any) -> None: ...


class TrainerLoop(Loop):
    """Hands reports to Ray Train. Train takes only folders, and the loop waits for their upload."""

    in_ray = True

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer.plan)
        self._trainer = trainer

    def checkpoint(self) -> Any:
        return self._trainer.checkpoint()

    def checkpoint_at(self, folder: str) -> Any:
        """Train takes only Ray's own class."""
        from ray.tune import Checkpoint

        return Checkpoint.from_directory(folder)

    def hand_over(self, metrics: dict[str, Any], note: Note, save: Save | None, ranks: Ranks | None) -> None:
        if save is None:
            self._trainer.send(metrics, None)
        elif save.staged is None:
            self._trainer.send(metrics, save.checkpoint)
        else:
            self._send_state_as_folder(metrics, save, ranks)

    def _send_state_as_folder(self, metrics: dict[str, Any], save: Save, ranks: Ranks | None) -> None:
        _once.warn(
            "foreground", "In a plain trainer the loop waits for a state's upload. Under as_trainable it does not."
        )
        with tempfile.TemporaryDirectory() as folder:
            checkpoint = self.checkpoint_at(folder)
            job = checkpoints.StateJob(save)
            try:
                job.write(Folder(checkpoint.filesystem, checkpoint.path), ranks)
            finally:
                job.finish(stored=True)
            self._trainer.send(metrics, checkpoint)

    def _prepare(self, save: Save) -> None:
        if save.move:
            raise ValueError(
                "move=True needs a Tune function or raytrack.as_trainable. A plain trainer's upload is not checked, so "
                "the only copy could be lost."
            )
        super()._prepare(save)
