"""``fit`` for ``transformers.Trainer``."""

from contextlib import ExitStack
from typing import Any

from transformers import Trainer

from raytrack.integrations.common.surroundings import in_ray
from raytrack.integrations.common.wrapping import wrap
from raytrack.integrations.huggingface.place import randomness_of
from raytrack.integrations.huggingface.reporting import Reporting

__all__ = ["fit"]


def fit(trainer: Any, *, save_every: float | str | None = None, **options: Any) -> Any:
    """In place of ``trainer.train()``: it resumes, reports each optimizer step, and hands the checkpoints over.

    Outside Ray it only trains, to the same weights. Returns what ``train`` returns.

    The trainer's ``save_steps`` and ``eval_steps`` hold, and a step whose score the sweep would keep is saved too. With
    ``eval_strategy="no"``, the scheduler's validation plan sets the period. If the sweep ranks by an evaluation, the
    last step gets one. ``eval_on_start`` gives a row for step 0, which has no checkpoint. The trainer's own
    early stopping also counts the evaluations at rungs. A validation leaves training's random state alone, which a bare
    ``trainer.train()`` does not, so repeat a winner with ``fit``.

    A step's row is sent when the next step begins. It times ``train_step``, ``optimizer``, ``evaluate`` and ``save``,
    and the wait ``data``. Each attempt works in a new ``raytrack-*`` folder inside the output folder. What the trainer
    writes beside its checkpoints is copied to ``trainer_output/`` in the trial's storage.

    Each checkpoint gains a ``raytrack.pt``. It holds a fingerprint of the weights and the optimizer, the place in the
    data and each rank's random state. It also holds the generators and counters of the dataset, sampler, collator and
    reward functions, the generators of the model, trainer and callbacks, and what epoch hooks set. Anything else that a
    callback keeps needs the trainer's own means of saving it.

    To find its place in a stream, a resume loads and drops the epoch's batches that are done. With another batch size
    or number of workers, the data's order differs. To resume weights that have other names on disk, such as experts,
    each rank briefly holds a second copy of the model in host memory. What ZeRO-3 has moved to NVMe is not checked,
    and DeepSpeed resumes only on as many ranks as it saved with. If the config's learning rate or weight decay has
    changed, the trial goes on with the new one, from the same point of its schedule.

    Args:
        trainer: A ``transformers.Trainer``, or any subclass.
        save_every: Seconds, or ``"auto"``, as for ``session.should_save``. It adds to the trainer's own saves.
        options: For ``train``. A ``resume_from_checkpoint`` is used until the trial has a checkpoint of its own,
            with the config's learning rate and schedule.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"trainer must be a transformers.Trainer, got a {type(trainer).__name__}")
    if not in_ray(save_every):
        return train_alone(trainer, options)
    return Reporting(trainer, save_every).train(options)


def train_alone(trainer: Any, options: dict[str, Any]) -> Any:
    """Train outside a sweep. It validates as it does inside, so that a config trains to the same weights in both."""
    with ExitStack() as undo:
        wrap(undo, trainer, "evaluate", randomness_of(trainer).left_alone)
        return trainer.train(**options)
