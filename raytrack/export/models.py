"""Write weights as the transformers model that a config describes, and refuse them if they are not that model's."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from raytrack.export.layouts import CONFIG
from raytrack.export.source import Progress
from raytrack.export.tensors import Weight, Weights, digest_of, write_checked
from raytrack.state.fingerprints import listed

_LAYER = re.compile(r".*?\.\d+\.")


def silence() -> None:
    """Turn off transformers' own bars and reports, which are about steps that the user did not ask for."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def class_of(config: dict[str, Any]) -> Any:
    """Find a config's model in transformers. It is ``None`` if the model has code of its own, which is never run."""
    return getattr(transformers, (config.get("architectures") or [""])[0], None)


def parsed(config: dict[str, Any], scratch: Path) -> Any:
    """Make transformers' object of a config. Its files spell infinity in a way that only its loader reads."""
    scratch.mkdir(parents=True, exist_ok=True)
    (scratch / CONFIG).write_text(json.dumps(config))
    return transformers.AutoConfig.from_pretrained(scratch, trust_remote_code=False)


def empty(config: dict[str, Any], scratch: Path) -> Any:
    """Make a config's model with no weights, or return ``None`` if transformers does not have its class."""
    kind = class_of(config)
    if kind is None:
        return None
    with torch.device("meta"):
        return kind(parsed(config, scratch))


def write(weights: Weights, config: dict[str, Any], folder: Path, scratch: Path, progress: Progress) -> None:
    """Write a model's state dict, and the config that loads it."""
    skeleton = empty(config, scratch)
    config = {name: value for name, value in config.items() if name != "torch_dtype"}
    set_everywhere(config, "dtype", str(main_dtype(weights)).removeprefix("torch."))
    if skeleton is not None:
        weights = _fitted(_without_prefix(weights, skeleton), skeleton)
        weights, is_tied = _without_twins(weights, skeleton)
        if not is_tied:
            set_everywhere(config, "tie_word_embeddings", False)
        weights = _as_on_disk(weights, skeleton)
    write_checked(weights, folder, progress)
    (folder / CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def main_dtype(weights: Weights) -> torch.dtype:
    sizes: Counter[torch.dtype] = Counter()
    for weight in weights.values():
        sizes[weight.dtype] += weight.byte_count
    return max(sizes, key=sizes.__getitem__)


def set_everywhere(config: dict[str, Any], name: str, value: Any) -> None:
    """Set a value in a config, and in those of the model's parts that have one of their own."""
    config[name] = value
    for key, part in config.items():
        if isinstance(part, dict) and name in part:
            config[key] = {**part, name: value}


def _without_prefix(weights: Weights, skeleton: Any) -> Weights:
    """Take the model out of a module that holds it, as a ``LightningModule`` does."""
    expected = skeleton.state_dict().keys()
    if not expected.isdisjoint(weights):
        return weights
    prefixes = [name.removesuffix(known) for known in expected for name in weights if name.endswith(f".{known}")]
    if not prefixes:
        return weights
    (prefix, most), *others = Counter(prefixes).most_common()
    if others and others[0][1] == most:
        raise ValueError(
            f"the checkpoint has two such models, {prefix[:-1]} and {others[0][0][:-1]}. Leave --base out."
        )
    return {name.removeprefix(prefix): weight for name, weight in weights.items() if name.startswith(prefix)}


def _fitted(weights: Weights, skeleton: Any) -> Weights:
    """Require each of the model's weights, in its shape. Buffers that a model makes for itself are dropped."""
    expected = skeleton.state_dict()
    twins = skeleton.all_tied_weights_keys
    present = {twins.get(name, name) for name in weights}
    missing = [name for name in expected if twins.get(name, name) not in present]
    misshapen = [name for name in expected if name in weights and weights[name].shape != tuple(expected[name].shape)]
    if missing:
        raise ValueError(f"the weights do not fit {type(skeleton).__name__}'s config: they lack {listed(missing)}")
    if misshapen:
        raise ValueError(f"the weights do not fit {type(skeleton).__name__}'s config: see {listed(misshapen)}")
    made = dict(skeleton.named_buffers(remove_duplicate=False)).keys() - expected.keys()
    return {name: weight for name, weight in weights.items() if name not in made}


def _without_twins(weights: Weights, skeleton: Any) -> tuple[Weights, bool]:
    """Keep one of each pair of tied weights. If training has parted a pair, keep all, and say that they are untied."""
    twins = skeleton.all_tied_weights_keys
    weights = dict(weights)
    for twin, original in twins.items():
        if twin in weights:
            weights.setdefault(original, weights[twin])
    for twin, original in twins.items():
        weights.setdefault(twin, weights[original])
    if all(_are_equal(weights[twin], weights[original]) for twin, original in twins.items()):
        return {name: weight for name, weight in weights.items() if name not in twins}, True
    return weights, False


def _are_equal(first: Weight, second: Weight) -> bool:
    return first is second or digest_of(first.load()) == digest_of(second.load())


def _as_on_disk(weights: Weights, skeleton: Any) -> Weights:
    """Give the weights the names and shapes that ``save_pretrained`` does, and vLLM expects, one layer at a time."""
    layers: dict[str, Weights] = defaultdict(dict)
    for name, weight in weights.items():
        layer = _LAYER.match(name)
        if layer:
            layers[layer[0]][name] = weight
        else:
            layers[name][name] = weight

    @lru_cache(maxsize=1)
    def converted(layer: str) -> dict[str, torch.Tensor]:
        return dict(revert_weight_conversion(skeleton, {name: part.load() for name, part in layers[layer].items()}))

    on_disk = {}
    for key, parts in layers.items():
        outlines = {name: torch.empty(part.shape, dtype=part.dtype, device="meta") for name, part in parts.items()}
        unchanged = {id(outline): parts[name] for name, outline in outlines.items()}
        for name, outline in revert_weight_conversion(skeleton, dict(outlines)).items():
            reshaped = Weight(tuple(outline.shape), outline.dtype, partial(_part_of, converted, key, name))
            on_disk[name] = unchanged.get(id(outline), reshaped)
    return on_disk


def _part_of(converted: Callable[[str], dict[str, torch.Tensor]], layer: str, name: str) -> torch.Tensor:
    return converted(layer)[name].contiguous()
