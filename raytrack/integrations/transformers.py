"""``fit`` for ``transformers.Trainer``."""

from typing import Any

from transformers import Trainer

from raytrack.integrations._hugging_face import Reporting, train_alone
from raytrack.integrations._steps import in_ray

__all__ = ["fit"]


def fit(trainer: Any, *, save_every: float | str | None = None, **options: Any) -> Any:
    """In place of ``trainer.train()``: it resumes, reports each optimizer step, and hands the checkpoints over.

    Outside Ray it only trains, to the same weights. Returns what ``train`` returns.

    Args:
        trainer: A ``transformers.Trainer``, or any subclass.
        save_every: Seconds, or ``"auto"``, as for ``session.should_save``. It adds to the trainer's own saves.
        options: For ``train``. A ``resume_from_checkpoint`` is used until the trial has a checkpoint of its own.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"trainer must be a transformers.Trainer, got a {type(trainer).__name__}")
    return Reporting(trainer, save_every).train(options) if in_ray(save_every) else train_alone(trainer, options)
