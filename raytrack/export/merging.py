"""Merge an adapter into its base with PEFT, one layer at a time.

transformers maps the base from its files, so it takes memory only where it is read. Each adapted layer is copied,
merged, compared with the unmerged layer on a random input, and then written.
"""

import copy
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from peft.mapping import PEFT_TYPE_TO_PREFIX_MAPPING
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper, ModulesToSaveWrapper
from safetensors.torch import load_file
from transformers.pytorch_utils import Conv1D

from raytrack.export import models
from raytrack.export.bases import GIVE_BASE, Base
from raytrack.export.layouts import ADAPTER_WEIGHTS
from raytrack.export.tensors import Weight, Weights, copied, release
from raytrack.results.model_origin import Origin
from raytrack.state.fingerprints import listed

_PREFIX = "base_model.model."
_KEEP_APART = "Export it with --adapter."
_REPEATABLE_STARTS = ("pissa", "olora")  # These take the adapter's first values out of the base, and again at a load.
_UNREPEATABLE_STARTS = ("pissa_niter", "corda", "loftq", "lora_ga")
_HEADS = {"SEQ_CLS": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING", "TOKEN_CLS": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING"}
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class WrongBase(ValueError):
    """This is not the model that the adapter was trained on. Another candidate may be."""


@dataclass
class Merged:
    weights: Weights
    config: dict[str, Any]


def merge(adapter: Path, base: Base, base_config: dict[str, Any], origin: Origin, scratch: Path) -> Merged:
    """Put the adapter on the base. The merging itself happens as each weight is read."""
    adapter_config = peft.PeftConfig.from_pretrained(str(adapter))
    _refuse_unmergeable(adapter_config, base, base_config)
    saved = load_file(adapter / ADAPTER_WEIGHTS)
    trained = {name.removeprefix(_PREFIX): Weight.of(tensor) for name, tensor in saved.items()}
    config = _config_in_training(origin, base_config, adapter_config, trained, scratch)
    changes_base = getattr(adapter_config, "init_lora_weights", None) in _REPEATABLE_STARTS
    dtype = getattr(torch, config.get("dtype") or "", None)

    loaded_as = None
    if changes_base:
        loaded_as = dtype
    model, not_in_base = _load(base, config, scratch, loaded_as)
    stored_dtype = model.dtype
    dtype = dtype or stored_dtype
    outlines = {name: _outline(tensor, stored_dtype, dtype) for name, tensor in model.state_dict().items()}
    _load_adapter(model, adapter_config, saved)
    _require_base(model, base, origin, trained, not_in_base, changes_base)
    return Merged(_merged_weights(model, outlines), config)


def _refuse_unmergeable(adapter_config: Any, base: Base, base_config: dict[str, Any]) -> None:
    start = str(getattr(adapter_config, "init_lora_weights", ""))
    if adapter_config.is_prompt_learning or getattr(adapter_config, "alora_invocation_tokens", None):
        raise ValueError(f"this kind of adapter acts on the prompt, so it cannot be merged. {_KEEP_APART}")
    if getattr(adapter_config, "layer_replication", None):
        raise ValueError(f"an adapter with layer_replication cannot be merged. {_KEEP_APART}")
    if start.startswith(_UNREPEATABLE_STARTS):
        raise ValueError(f"init_lora_weights={start} changed the base in a way that cannot be repeated. {_KEEP_APART}")
    if base_config.get("quantization_config"):
        raise ValueError(
            f"the base {base} is stored quantized, and a merge would be rounded away. Give --base with the model "
            "that it was quantized from, or export with --adapter."
        )


def _config_in_training(
    origin: Origin, base_config: dict[str, Any], adapter_config: Any, trained: Weights, scratch: Path
) -> dict[str, Any]:
    """Return the config that the trainer had, or else as much of it as the adapter shows."""
    config = dict(origin.config or base_config)
    if origin.config is None or config.pop("quantization_config", None):
        config.pop("dtype", None)  # The base's own is then the best that is known.
    if models.class_of(config) is None:
        raise ValueError(f"the base has code of its own, which raytrack does not run. {_KEEP_APART}")
    if origin.config is not None:
        return config

    if adapter_config.task_type in _HEADS:
        classes = getattr(transformers, _HEADS[adapter_config.task_type])
        config["architectures"] = [classes[type(models.parsed(config, scratch))].__name__]
        for head in ("score.weight", "classifier.weight"):
            if head in trained:
                config["id2label"] = {number: f"LABEL_{number}" for number in range(trained[head].shape[0])}
                config.pop("label2id", None)
    skeleton = models.empty(config, scratch)
    embedding = next(name for name, module in skeleton.named_modules() if module is skeleton.get_input_embeddings())
    for name in (f"{embedding}.weight", f"{embedding}.base_layer.weight"):
        if name in trained and "text_config" in config:
            config["text_config"] = {**config["text_config"], "vocab_size": trained[name].shape[0]}
        elif name in trained:
            config["vocab_size"] = trained[name].shape[0]
    return config


def _load(base: Base, config: dict[str, Any], scratch: Path, dtype: torch.dtype | None) -> tuple[Any, list[str]]:
    """Map the base. Return it, and the weights that its files lack or have in another shape."""
    untyped = dict(config)
    models.set_everywhere(untyped, "dtype", None)  # "auto" then goes by the files, which are mapped and not copied.
    untyped.pop("torch_dtype", None)
    model, loading = models.class_of(config).from_pretrained(
        base.name,
        revision=base.revision,
        config=models.parsed(untyped, scratch),
        dtype=dtype or "auto",
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    return model, sorted({*loading["missing_keys"], *(name for name, *_ in loading["mismatched_keys"])})


def _outline(tensor: torch.Tensor, stored_dtype: torch.dtype, dtype: torch.dtype) -> torch.Tensor:
    if tensor.dtype != stored_dtype:  # A buffer of integers, or what the model keeps in float32.
        dtype = tensor.dtype
    return torch.empty(tensor.shape, dtype=dtype, device="meta")


def _load_adapter(model: Any, adapter_config: Any, saved: dict[str, torch.Tensor]) -> None:
    """Put the adapter's layers into the model, and fill them."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of tied weights, which the export unties.
        try:
            wrapped = peft.PeftModel(model, adapter_config)
            _map_whole_weights(wrapped, saved)
            result = peft.set_peft_model_state_dict(wrapped, saved)
        except (RuntimeError, KeyError, ValueError) as error:
            raise WrongBase(f"the adapter does not fit its base: {str(error)[:300]}. {GIVE_BASE}") from None
    unfilled = [name for name in result.missing_keys if _is_of_adapter(name, adapter_config)]
    unmatched = [*result.unexpected_keys, *unfilled]
    if unmatched:
        raise WrongBase(f"the adapter does not fit its base: see {listed(unmatched)}. {GIVE_BASE}")
    model.eval().requires_grad_(False)


def _map_whole_weights(wrapped: Any, saved: dict[str, torch.Tensor]) -> None:
    """Let the weights that were saved whole stay in their file. A load would copy them, and round them to the base."""
    for name, parameter in wrapped.named_parameters(remove_duplicate=False):
        release(parameter)
        tensor = saved.get(name.replace(".modules_to_save.default.", "."))
        if tensor is not None and tensor.shape == parameter.shape:
            parameter.data = tensor


def _is_of_adapter(name: str, adapter_config: Any) -> bool:
    return PEFT_TYPE_TO_PREFIX_MAPPING[adapter_config.peft_type] in name and "default" in name.split(".")


def _require_base(
    model: Any, base: Base, origin: Origin, trained: Weights, not_in_base: list[str], changes_base: bool
) -> None:
    """Compare the base with the samples that the trainer drew from its frozen weights."""
    supplied = {name.replace(".base_layer.", ".") for name in trained}
    different = [name for name in not_in_base if name not in supplied and not _is_tied_to(model, name, supplied)]
    for name, parameter in model.named_parameters():
        is_replaced = ".original_module." in name or (changes_base and ".base_layer." in name)
        if name in origin.samples and not is_replaced and not _has_samples(parameter, *origin.samples[name]):
            different.append(name)
    if different:
        raise WrongBase(
            f"{base} is not the base that the adapter was trained on: it differs in {listed(different)}. It has "
            f"changed since, or the script changed it before training. {GIVE_BASE}"
        )


def _is_tied_to(model: Any, name: str, names: set[str]) -> bool:
    twins = model.all_tied_weights_keys
    return twins.get(name, name) in {twins.get(other, other) for other in names}


def _has_samples(parameter: torch.Tensor, stride: int, samples: list[float]) -> bool:
    values = parameter.reshape(-1)[::stride][: len(samples)].float().clone()
    release(parameter)
    # The script may have loaded the base in a narrower type than it is stored in.
    return any(values.to(dtype).float().tolist() == samples for dtype in _FLOATS)


def _merged_weights(model: Any, outlines: dict[str, torch.Tensor]) -> Weights:
    layers = _adapted_layers(model)
    plain = model.state_dict()
    weights = {}
    for name, outline in outlines.items():
        parts = name.split(".")
        parents = [".".join(parts[:count]) for count in range(1, len(parts))]
        layer = next((parent for parent in parents if parent in layers), None)
        if layer is None:
            weights[name] = Weight.of(plain[name], outline.dtype)
        else:
            load = partial(_merged_tensor, layers[layer], name, name.removeprefix(f"{layer}."), outline.dtype)
            weights[name] = Weight(tuple(outline.shape), outline.dtype, load)
    return weights


def _adapted_layers(model: Any) -> dict[str, Any]:
    kinds = (BaseTunerLayer, AuxiliaryTrainingWrapper)
    return {name: module for name, module in model.named_modules() if isinstance(module, kinds)}


def _merged_tensor(layer: Any, name: str, name_in_layer: str, dtype: torch.dtype) -> torch.Tensor:
    """Merge a copy of a layer in float32, and round once. The copy also parts a weight from one that is tied to it."""
    if isinstance(layer, ModulesToSaveWrapper):  # It was trained whole, so there is nothing to merge.
        return copied(_unloaded(layer).state_dict()[name_in_layer], dtype)
    working = copy.deepcopy(layer).float()
    for parameter in layer.parameters():
        release(parameter)
    probe = _probe(working)
    expected = None
    if probe is not None:
        expected = working(probe)
    try:
        merged = _unloaded(working)
    except NotImplementedError:
        raise ValueError(f"PEFT cannot merge this kind of adapter. {_KEEP_APART}") from None
    if expected is not None and not (merged(probe) - expected).norm() <= 1e-3 * expected.norm():
        raise ValueError(f"merged, {name} does not compute what it does with the adapter. {_KEEP_APART}")
    return merged.state_dict()[name_in_layer].to(dtype)


def _probe(layer: Any) -> torch.Tensor | None:
    """Make a random input for an adapted linear layer or embedding."""
    if not isinstance(layer, BaseTunerLayer):
        return None
    inner = layer.get_base_layer()
    random = torch.Generator().manual_seed(0)
    if type(inner) is torch.nn.Linear:
        return torch.randn(4, inner.in_features, generator=random)
    if type(inner) is Conv1D:
        return torch.randn(4, inner.nx, generator=random)
    if type(inner) is torch.nn.Embedding:
        return torch.randint(inner.num_embeddings, (64,), generator=random)
    return None


def _unloaded(module: Any) -> Any:
    """Do to one module what PEFT's ``merge_and_unload`` does to each of a model's."""
    if hasattr(module, "unload_and_optionally_merge_module"):
        module = module.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    elif isinstance(module, BaseTunerLayer):
        module.merge()
        module = module.get_base_layer()
    for name, child in list(module.named_children()):
        setattr(module, name, _unloaded(child))
    return module
