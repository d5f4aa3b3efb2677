"""Where transformers' checkpoints and its resume do not cover a model's weights."""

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
    """The trained parameters that ``save_pretrained`` would leave out."""
    *_, model = wrappers(model)
    named, weights = dict(model.named_parameters()), model.state_dict(keep_vars=True)
    if adapters := getattr(model, "peft_config", None):
        from peft import get_peft_model_state_dict

        saved = [one for name in adapters for one in get_peft_model_state_dict(model, weights, name).values()]
        # A tuned prompt is saved as its encoder's output, which is all that there is to a plain one.
        saved += [one for name, one in named.items() if name.startswith("prompt_encoder.") and ".embedding." in name]
    else:
        ignored = getattr(model, "_keys_to_ignore_on_save", None) or ()
        saved = [one for name, one in weights.items() if name not in ignored]
    return left_out(model, saved)


def load(trainer: Any, trainers_load: Any, folder: str, *arguments: Any) -> None:
    """The trainer saves an adapter that was added with ``add_adapter``, and then finds no weights to resume from."""
    model, path = trainer.model, os.path.join(folder, "adapter_model.safetensors")
    if arguments or not (isinstance(model, PreTrainedModel) and os.path.exists(path)):
        return trainers_load(folder, *arguments)
    from peft import set_peft_model_state_dict

    weights = {name.removeprefix("base_model.model."): one for name, one in load_file(path).items()}
    set_peft_model_state_dict(model, weights, model.active_adapters()[0])


def load_renamed(model: Any, folder: str) -> None:
    """Some weights have other names or shapes on disk, such as experts. Only ``from_pretrained`` converts them back."""
    *_, model = wrappers(model)
    if not isinstance(model, PreTrainedModel):
        return
    own, stored = model.state_dict(), set()
    for path in glob.glob(os.path.join(glob.escape(folder), "model*.safetensors")):
        with safe_open(path, "pt") as file:
            stored |= set(file.keys())
    if stored <= own.keys():
        return
    with torch.random.fork_rng(devices=[]):
        loaded, found = type(model).from_pretrained(
            folder, config=copy.deepcopy(model.config), dtype=model.dtype, output_loading_info=True
        )
    weights = {name: one for name, one in loaded.state_dict().items() if name not in found["missing_keys"]}
    model.load_state_dict(weights, strict=False)
