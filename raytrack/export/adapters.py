"""Put an adapter that comes out of shards into the form in which PEFT saves one."""

import re
from typing import Any

from raytrack.export.tensors import Weights

_LORA = re.compile(r"base_model\.model\.(.+)\.lora_(embedding_)?A\b.*")


def as_saved(weights: Weights, adapter: str) -> Weights:
    """Drop the adapter's own name from each weight's, and the weights of TRL's reference adapter."""
    saved = {}
    for name, weight in weights.items():
        if ".original_module." in name or re.search(r"\.(lora_\w+|modules_to_save)\.ref\b", name):
            continue
        name = name.replace(f".modules_to_save.{adapter}.", ".")
        name = re.sub(rf"(\.lora_\w+)\.{re.escape(adapter)}\b", r"\1", name)
        saved[name] = weight
    return saved


def parted(weights: Weights) -> tuple[Weights, Weights]:
    """Part the state dict of a model under LoRA into the adapter's weights and the base's."""
    adapter = {}
    base = {}
    for name, weight in weights.items():
        if ".lora_" in name:
            adapter[name] = weight
        else:
            base[name.removeprefix("base_model.model.").replace(".base_layer.", ".")] = weight
    return adapter, base


def config_of_verl(adapter: Weights, recorded: dict[str, Any]) -> dict[str, Any]:
    """Make the config of verl's LoRA, of which verl records the rank, the alpha and the task."""
    targets = sorted({match[1] for match in map(_LORA.fullmatch, adapter) if match})
    return {
        "peft_type": "LORA",
        "task_type": str(recorded["task_type"]).removeprefix("TaskType."),
        "r": recorded["r"],
        "lora_alpha": recorded["lora_alpha"],
        "target_modules": targets,
    }
