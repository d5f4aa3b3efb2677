"""Find and load the weights that transformers' own checkpoints, or its resume, would miss."""

import copy
import glob
import os
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from transformers import PreTrainedModel

from raytrack.state.fingerprints import left_out
from raytrack.state.objects import wrappers


def unsaved(model: Any) -> list[str]:
    """Name the trained parameters that ``save_pretrained`` would leave out."""
    *_, model = wrappers(model)
    weights = model.state_dict(keep_vars=True)
    if getattr(model, "peft_config", None):
        return left_out(model, _saved_by_peft(model, weights))
    ignored = getattr(model, "_keys_to_ignore_on_save", None) or ()
    return left_out(model, [weight for name, weight in weights.items() if name not in ignored])


def _saved_by_peft(model: Any, weights: dict[str, torch.Tensor]) -> list[torch.Tensor]:
    from peft import get_peft_model_state_dict

    saved = []
    for adapter in model.peft_config:
        saved.extend(get_peft_model_state_dict(model, weights, adapter).values())
    for name, parameter in model.named_parameters():
        # A tuned prompt is saved as its encoder's output, which is all that there is to a plain one.
        if name.startswith("prompt_encoder.") and ".embedding." in name:
            saved.append(parameter)
    return saved


def describe(trainer: Any, folder: str) -> None:
    """Add the model's config and its tokenizer to a checkpoint. The trainer leaves them out beside FSDP's shards."""
    if any(os.path.exists(os.path.join(folder, name)) for name in ("config.json", "adapter_config.json")):
        return
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    if getattr(model, "peft_config", None):
        model.peft_config[_active_adapter(model)].save_pretrained(folder)
    elif isinstance(model, PreTrainedModel):
        config = copy.deepcopy(model.config)
        config.architectures = [type(model).__name__.removeprefix("FSDP")]
        config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)
    if trainer.processing_class is not None:
        trainer.processing_class.save_pretrained(folder)


def _active_adapter(model: Any) -> str:
    if isinstance(model, PreTrainedModel):
        return str(model.active_adapters()[0])
    return str(model.active_adapter)


def load(trainer: Any, trainers_load: Any, folder: str, *arguments: Any) -> None:
    """Load a checkpoint's weights, also those of an adapter that was added with ``add_adapter``.

    The trainer saves such an adapter, and then finds no weights to resume from.
    """
    model = trainer.model
    path = os.path.join(folder, "adapter_model.safetensors")
    has_added_adapter = isinstance(model, PreTrainedModel) and os.path.exists(path)
    if arguments or not has_added_adapter:
        return trainers_load(folder, *arguments)
    from peft import set_peft_model_state_dict

    weights = {name.removeprefix("base_model.model."): weight for name, weight in load_file(path).items()}
    set_peft_model_state_dict(model, weights, model.active_adapters()[0])


def load_renamed(model: Any, folder: str) -> None:
    """Load weights that have other names or shapes on disk, such as experts. Only ``from_pretrained`` converts them."""
    *_, model = wrappers(model)
    if not isinstance(model, PreTrainedModel):
        return
    if model.state_dict().keys() >= _names_on_disk(folder):
        return
    with torch.random.fork_rng(devices=[]):
        loaded, loading_info = type(model).from_pretrained(
            folder, config=copy.deepcopy(model.config), dtype=model.dtype, output_loading_info=True
        )
    missing = loading_info["missing_keys"]
    weights = {name: weight for name, weight in loaded.state_dict().items() if name not in missing}
    model.load_state_dict(weights, strict=False)


def _names_on_disk(folder: str) -> set[str]:
    names = set()
    for path in glob.glob(os.path.join(glob.escape(folder), "model*.safetensors")):
        with safe_open(path, "pt") as file:
            names.update(file.keys())
    return names
