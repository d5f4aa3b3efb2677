"""The settings that a trainer really has, as the flat dict of plain values that ``check_settings`` takes."""

import re
from collections.abc import Mapping, Sized
from enum import Enum
from numbers import Integral, Real
from os import PathLike
from typing import Any

from raytrack.state import hyperparameters

# These differ between trials or attempts by themselves, or are secret.
_INCIDENTAL = re.compile(
    r"(^|[._])(port|token|secret|password|api_key)$"
    r"|(^|\.)(output_dir|logging_dir|run_name|experiment_name|local_rank|hub_model_id|default_local_dir|ray_kwargs)$"
)
# PEFT's names, and the flags that TRL's scripts have for them.
_LORA_NAMES = {
    "r": "lora_r",
    "target_modules": "lora_target_modules",
    "modules_to_save": "lora_modules_to_save",
    "lora_alpha": "lora_alpha",
    "lora_dropout": "lora_dropout",
    "use_rslora": "use_rslora",
    "use_dora": "use_dora",
}
_LIGHTNING_LIMITS = (
    "max_epochs",
    "min_epochs",
    "max_steps",
    "min_steps",
    "limit_train_batches",
    "limit_val_batches",
    "val_check_interval",
    "check_val_every_n_epoch",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "precision",
)


def flat(settings: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Give nested settings dotted names and plain values."""
    flattened: dict[str, Any] = {}
    for key, value in settings.items():
        name = f"{prefix}{key}"
        if _INCIDENTAL.search(name):
            continue
        if isinstance(value, Mapping):
            flattened |= flat(value, f"{name}.")
        else:
            flattened[name] = _plain(value)
    return flattened


def _plain(value: Any) -> Any:
    """Turn a value into one that JSON can hold. Other objects become their names, as a ``repr`` may hold an address."""
    if isinstance(value, Enum):
        return _plain(value.value)
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real):
        return float(value)
    if isinstance(value, PathLike):
        return str(value)
    if isinstance(value, Mapping):
        return flat(value)
    if isinstance(value, set | frozenset):
        return sorted(map(_plain, value), key=str)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return getattr(value, "__name__", type(value).__name__)


def of_training(model: Any, optimizers: list[Any]) -> dict[str, Any]:
    """Return the model's size, and the optimizers' hyperparameters from before any checkpoint was loaded."""
    settings: dict[str, Any] = {
        "model.class": type(model).__name__,
        "model.trained_parameters": sum(_size(weight) for weight in model.parameters() if weight.requires_grad),
    }
    for number, optimizer in enumerate(optimizers):
        settings[f"optimizers.{number}.class"] = type(optimizer).__name__
        groups = dict(enumerate(hyperparameters.configured(optimizer)))
        settings |= flat(groups, f"optimizers.{number}.")
    return settings


def _size(weight: Any) -> int:
    """Count a parameter's values. Under ZeRO-3 it is empty, and has the count in an attribute."""
    return int(getattr(weight, "ds_numel", weight.numel()))


def of_hugging_face(trainer: Any) -> dict[str, Any]:
    model = trainer.model
    settings = flat(trainer.args.to_dict())
    config = getattr(model, "config", None)
    if hasattr(config, "to_dict"):
        settings |= flat(config.to_dict(), "model.config.")  # type: ignore[union-attr]
    for adapter, peft_config in getattr(model, "peft_config", {}).items():
        for name, value in peft_config.to_dict().items():
            settings |= flat({_LORA_NAMES.get(name, f"peft.{adapter}.{name}"): value})
    for name in ("train_dataset", "eval_dataset"):
        if isinstance(getattr(trainer, name), Sized):
            settings[f"{name}.length"] = len(getattr(trainer, name))
    if hasattr(trainer, "reward_func_names"):
        settings["rewards.names"] = list(trainer.reward_func_names)
    return settings


def of_lightning(trainer: Any) -> dict[str, Any]:
    """Return a Lightning trainer's settings. Call it once the trainer has its data and its optimizers."""
    settings = flat({name: getattr(trainer, name, None) for name in _LIGHTNING_LIMITS})
    settings["train_batches.length"] = str(trainer.num_training_batches)  # It is infinite for a stream.
    settings["train_batches.size"] = _plain(getattr(trainer.train_dataloader, "batch_size", None))
    for owner in (trainer.datamodule, trainer.lightning_module):
        settings |= flat(getattr(owner, "hparams", {}))
    return settings | of_training(trainer.lightning_module, trainer.optimizers)
