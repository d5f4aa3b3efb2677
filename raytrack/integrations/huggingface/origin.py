"""Add to a transformers checkpoint what ``raytrack export`` needs, and the trainer leaves out.

An adapter names its base only as the script did, and a whole model does not name it at all.
"""

import json
import os
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants
from torch.distributed.tensor import DTensor, Replicate, Shard
from transformers import PreTrainedModel

from raytrack.results.model_origin import ORIGIN, Origin, Samples
from raytrack.state.objects import local, plain_name

_SAMPLES = 16
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class OriginFile:
    """Writes the same description into each checkpoint. Make it before training. Every rank may call ``write``."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._samples: Samples = {}
        # They are drawn now, as a trainer that merges and unmerges the adapter to generate would round the base.
        if trainer.args.process_index == 0:
            self._samples = frozen_samples(self._model())

    def write(self, folder: str) -> None:
        if self._trainer.args.process_index == 0:
            os.makedirs(folder, exist_ok=True)
            Path(folder, ORIGIN).write_text(self._text)

    @cached_property
    def _text(self) -> str:
        revision = (getattr(self._trainer.args, "model_init_kwargs", None) or {}).get("revision")
        return json.dumps(asdict(describe(self._model(), self._samples, revision)))

    def _model(self) -> Any:
        return self._trainer.accelerator.unwrap_model(self._trainer.model, keep_torch_compile=False)


def describe(model: Any, samples: Samples, revision: str | None = None) -> Origin:
    base = _without_peft(model)
    if not isinstance(base, PreTrainedModel):
        return Origin()
    name = str(base.name_or_path)
    config = json.loads(base.config.to_json_string())
    config["architectures"] = [_architecture(base)]
    config["dtype"] = str(base.dtype).removeprefix("torch.")
    found: dict[str, Any] = {"base": name, "config": config, "samples": samples}
    if base.can_generate() and base.generation_config is not None:
        found["generation_config"] = json.loads(base.generation_config.to_json_string())
    if getattr(model, "peft_config", None):
        found["adapter"] = _active_adapter(model)
        revision = model.peft_config[found["adapter"]].revision or revision
    if os.path.isdir(name):
        found["base_folder"] = os.path.abspath(name)
    elif name:
        found["revisions"] = _cached_commits(name, revision or "main")
    return Origin(**found)


def _without_peft(model: Any) -> Any:
    if hasattr(model, "get_base_model"):
        return model.get_base_model()
    return model


def _architecture(model: Any) -> str:
    """Name the model's class in transformers. FSDP and scripts subclass it."""
    for kind in type(model).__mro__:
        if kind.__module__.startswith(("transformers.models.", "transformers_modules.")):
            return str(kind.__name__).removeprefix("FSDP")
    return type(model).__name__.removeprefix("FSDP")


def _active_adapter(model: Any) -> str:
    if isinstance(model, PreTrainedModel):
        return str(model.active_adapters()[0])
    return str(model.active_adapters[0])


def _cached_commits(name: str, revision: str) -> list[str]:
    """List the model's commits in the Hub's cache, with ``revision`` first. A model does not know its own commit."""
    cache = Path(constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
    commits = sorted(snapshot.name for snapshot in cache.glob("snapshots/*"))
    reference = cache / "refs" / revision
    if reference.is_file():
        revision = reference.read_text().strip()
    return sorted(commits, key=lambda commit: not commit.startswith(revision)) or [revision]


def frozen_samples(model: Any) -> Samples:
    """Draw a few values from each frozen weight under an adapter, by which the export knows the base again."""
    samples: Samples = {}
    if not getattr(model, "peft_config", None):
        return samples
    for module_name, module in _without_peft(model).named_modules():
        if hasattr(module, "quant_state"):  # Its floats are packed integers.
            continue
        for name, parameter in module.named_parameters(module_name, recurse=False):
            start = _start_of(parameter)
            if parameter.requires_grad or start is None or start.dtype not in _FLOATS or not start.numel():
                continue
            stride = start.numel() // _SAMPLES + 1
            samples[plain_name(name)] = stride, start.reshape(-1)[::stride].tolist()
    return samples


def _start_of(parameter: Any) -> torch.Tensor | None:
    """Return rank 0's part of a weight, if that is where the weight begins."""
    if hasattr(parameter, "ds_tensor"):
        part = parameter.ds_tensor
        if part is None or part.numel() != part.ds_numel:  # ZeRO has moved it to a disk.
            return None
        return part
    if type(parameter) is DTensor:
        if not all(placement in (Replicate(), Shard(0)) for placement in parameter.placements):
            return None
        return local(parameter)
    if type(parameter) is not torch.nn.Parameter or parameter.is_meta:
        return None
    return local(parameter)
