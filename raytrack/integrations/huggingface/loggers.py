"""What ``Reporting`` must know of transformers' own loggers: how they name metrics, and how they are closed."""

from typing import Any

from transformers.integrations.integration_utils import rewrite_logs

from raytrack.integrations.common.classes import comes_from, is_a

_LIBRARIES = ("transformers.", "trl.", "raytrack.")
# W&B's callback puts these in the run's summary, under the names that they have.
_TOTALS = ("train_loss", "train_runtime", "train_samples_per_second", "train_steps_per_second", "total_flos")


def named_as_in_wandb(logs: dict[str, Any], step: int) -> dict[str, Any]:
    """Return the logs under the names that transformers' W&B callback gives them, which are those in a sweep file."""
    renamed: dict[str, Any] = rewrite_logs({name: value for name, value in logs.items() if name not in _TOTALS})
    return renamed | {"train/global_step": step}


def always_logs_the_same_names(trainer: Any) -> bool:
    """Whether the trainer and its callbacks are all stock. The user's own code may log further names at any step."""
    parts = [trainer, *trainer.callback_handler.callbacks]
    return all(type(part).__module__.startswith(_LIBRARIES) for part in parts)


def close_all_but_wandb(trainer: Any) -> None:
    for callback in trainer.callback_handler.callbacks:
        if comes_from(callback, "transformers.integrations") and not is_a(callback, "WandbCallback"):
            callback.on_train_end(trainer.args, trainer.state, trainer.control, model=trainer.model)
