"""Tell from the names of a checkpoint's files where its weights are, and which other files belong to the model."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum

from raytrack.results.model_origin import ORIGIN

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "preprocessor_config.json", "processor_config.json")

_SAFETENSORS = r"model(-\d+-of-\d+)?\.safetensors"
_PICKLES = r"(pytorch_model(-\d+-of-\d+)?|adapter_model)\.bin"
# Weights in any format, and the state of a training: its optimizer, its random numbers and its arguments.
_NOT_BESIDE_A_MODEL = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|pkl|pickle|distcp|onnx|gguf|h5|msgpack|ot|index\.json)"
    r"|(.*/)?(\.[^/]*|trainer_state\.json|latest|zero_to_\w+\.py|README\.md|adapter_config\.json|raytrack[^/]*)"
    r"|(\.[^/]*|global_step[^/]*|optimizer[^/]*|checkpoint-\d+|runs|ref|original|onnx)/.*",
    re.DOTALL,
)
_OF_A_TOKENIZER = re.compile(
    r"(tokeniz|vocab|merges|special_tokens|added_tokens|chat_template|additional_chat_templates/|normalizer|tekken).*"
    r"|\w*processor_config\.json|[^/]*\.(model|tiktoken)"
)


class Kind(Enum):
    SAFETENSORS = "safetensors"  # As ``save_pretrained`` writes them, of a whole model or of an adapter.
    PICKLES = "pickles"  # State dicts that ``torch.save`` wrote.
    FSDP = "FSDP"
    ZERO = "ZeRO"
    VERL = "verl"
    MEGATRON = "Megatron"
    LIGHTNING = "Lightning"
    STATE = "state"  # Of ``session.report``, or of a loop's own ``dcp.save``.
    OTHER = "other"


@dataclass(frozen=True)
class Layout:
    kind: Kind
    root: str = ""  # The folder that has the weights, in the checkpoint.
    weights: list[str] = field(default_factory=list)  # The files in it that they are read from.
    described_in: str | None = None  # The folder that has the config and the tokenizer, where there may be any.


def layout_of(names: Collection[str], adapter: str = "default") -> Layout:
    """Find the weights. Where they are stored twice, choose the files that need no joining."""
    # Ray's own callback for transformers saves in checkpoint/. PEFT saves an adapter that has a name under that name.
    for root in (adapter, "", "checkpoint"):
        layout = _of_transformers(_below(names, root), root)
        if layout is not None:
            return layout
    if any(name.startswith("actor/") for name in names):
        layout = _of_verl(names)
        if layout is not None:
            return layout
    return _of_a_loop(names)


def beside_the_weights(names: Collection[str]) -> list[str]:
    """Select the files that go with a model: its config, its tokenizer, its chat templates and its code."""
    return sorted(name for name in names if not _NOT_BESIDE_A_MODEL.fullmatch(name))


def of_a_tokenizer(names: Collection[str]) -> list[str]:
    return sorted(name for name in names if _OF_A_TOKENIZER.fullmatch(name))


def _of_transformers(names: list[str], root: str) -> Layout | None:
    if not {CONFIG, ADAPTER_CONFIG, ORIGIN, "trainer_state.json"}.intersection(names):
        return None
    described_in = ""
    if root == "checkpoint":
        described_in = root
    if ADAPTER_WEIGHTS in names:
        return Layout(Kind.SAFETENSORS, root, [ADAPTER_WEIGHTS], described_in)
    patterns = {
        Kind.SAFETENSORS: _SAFETENSORS,
        Kind.PICKLES: _PICKLES,
        Kind.FSDP: r"pytorch_model_fsdp_0/.*",
        Kind.ZERO: r"global_step\d+/.*_(model|optim)_states\.pt",
    }
    for kind, pattern in patterns.items():
        weights = _matching(names, pattern)
        if weights:
            return Layout(kind, root, weights, described_in)
    return None


def _of_verl(names: Collection[str]) -> Layout | None:
    shards = _matching(_below(names, "actor"), r"model_world_size_\d+_rank_\d+\.pt")
    if shards:
        return Layout(Kind.VERL, "actor", shards, "actor/huggingface")
    for root in ("actor/model/huggingface", "actor/huggingface"):
        weights = _matching(_below(names, root), _SAFETENSORS)
        if weights:
            return Layout(Kind.SAFETENSORS, root, weights, root)
    if _matching(names, r"actor/(model/)?dist_ckpt/.*"):
        return Layout(Kind.MEGATRON, "actor")
    return None


def _of_a_loop(names: Collection[str]) -> Layout:
    if "checkpoint.ckpt" in names:
        return Layout(Kind.LIGHTNING, weights=["checkpoint.ckpt"])
    for root in ("checkpoint.ckpt", ""):  # Under DeepSpeed or FSDP, Lightning's checkpoint is a folder.
        below = _below(names, root)
        zero = _matching(below, r"[^/]+/[^/]*_(model|optim)_states\.pt")
        if zero and "latest" in below:
            return Layout(Kind.ZERO, root, zero)
        if ".metadata" in below and _matching(below, r"[^/]*\.distcp"):
            return Layout(Kind.STATE, root)
    return Layout(Kind.OTHER)


def _below(names: Collection[str], root: str) -> list[str]:
    if not root:
        return list(names)
    return [name.removeprefix(f"{root}/") for name in names if name.startswith(f"{root}/")]


def _matching(names: Collection[str], pattern: str) -> list[str]:
    return sorted(name for name in names if re.fullmatch(pattern, name))
