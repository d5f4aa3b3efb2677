"""Write one checkpoint's model into a folder, by the way that fits its kind. ``exporting.py`` adds the card.

Copying a whole model takes seconds, and importing torch and transformers as long again. So each way imports its own.
"""

import json
import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raytrack.engine.manifests import METADATA
from raytrack.export import bases, layouts
from raytrack.export.bases import GIVE_BASE, Base
from raytrack.export.layouts import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, GENERATION_CONFIG, INDEX, TOKENIZER, Kind
from raytrack.export.source import Source
from raytrack.results.model_origin import ORIGIN, Origin

if TYPE_CHECKING:
    from raytrack.export.merging import Merged
    from raytrack.export.tensors import Weights

OWN_README = "README.checkpoint.md"  # What becomes of a README.md in a folder that is copied.


@dataclass(frozen=True)
class Wishes:
    """What the user has asked for, and what the sweep knows of the base."""

    keep_adapter: bool = False
    base: Base | None = None
    named_base: str = ""  # What the trial's command or config names as its model.
    projects: tuple[str, ...] = ()  # The folders that the sweep was run in.


@dataclass
class Made:
    """What a folder has been given."""

    what: str  # As the object of a sentence.
    library: str | None = None  # The one that loads it, by the Hub's name for that.
    architecture: str | None = None
    base: Base | None = None
    remarks: list[str] = field(default_factory=list)


class Assembly:
    def __init__(self, source: Source, wishes: Wishes, folder: Path) -> None:
        self._source = source
        self._wishes = wishes
        self._folder = folder
        self._scratch = source.scratch / ".work"
        self._origin = Origin.from_stored(source.json(ORIGIN) or {})
        self._layout = layouts.layout_of(source.files, self._origin.adapter)
        self._weights = source.below(self._layout.root)
        self._described = replace(source, files={})
        if self._layout.described_in is not None:
            self._described = source.below(self._layout.described_in)
        self._adapter_config = self._weights.json(ADAPTER_CONFIG)
        self._remarks: list[str] = []

    def run(self) -> Made:
        kind = self._layout.kind
        if kind is Kind.MEGATRON:
            raise ValueError(
                "these are Megatron's own shards, which only Megatron joins. Run `python -m verl.model_merger merge "
                f"--backend megatron --local_dir {self._weights.folder.path} --target_dir FOLDER`."
            )
        if self._adapter_config is not None and kind is not Kind.OTHER:
            made = self._of_adapter(self._staged_adapter())
        elif "lora_train_meta.json" in self._weights.files:
            made = self._of_verl_adapter()
        elif self._wishes.keep_adapter:
            raise ValueError("--adapter is for a checkpoint of LoRA or another adapter, and this one has none")
        elif kind is Kind.OTHER:
            made = self._copy_all()
        elif kind is Kind.SAFETENSORS and CONFIG in self._described.files:
            made = self._copy_model()
        else:
            made = self._join()
        return replace(made, remarks=self._remarks)

    # Without an adapter.

    def _copy_all(self) -> Made:
        if self._wishes.base is not None:
            raise ValueError("--base has no use here, as raytrack knows of no weights in this checkpoint")
        targets = {name: name for name in self._source.files if name != METADATA}
        for name in targets:
            if name.lower() == "readme.md":
                targets[name] = OWN_README
        self._source.copy_checked(targets, self._folder)
        return Made("the checkpoint's files")

    def _copy_model(self) -> Made:
        names = list(self._layout.weights)
        index = self._weights.json(INDEX)
        if index is not None:
            missing = set(index["weight_map"].values()) - set(names)
            if missing:
                raise ValueError(f"the checkpoint's {INDEX} names {min(missing)}, which it does not have")
            names.append(INDEX)
        self._weights.copy_checked({name: name for name in names}, self._folder)
        _require_safetensors(self._folder, self._layout.weights)
        self._add_small_files(self._bases())
        return self._model(self._described.json(CONFIG) or {}, "the model")

    def _join(self) -> Made:
        from raytrack.export import tensors

        config = self._described.json(CONFIG) or self._origin.config
        is_of_transformers = self._layout.kind is Kind.FSDP or "trainer_state.json" in self._weights.files
        if config is None and (is_of_transformers or self._wishes.base):
            config = self._config_of_base()
        sets = self._read_weights(config)
        if not sets:
            return self._copy_all()
        if config is None:
            for key, weights in sets.items():
                stem = re.sub(r"[^\w.-]", "_", key)
                tensors.write_checked(weights, self._folder, self._source.progress, stem)
            self._described.copy(layouts.beside_the_weights(self._described.files), self._folder)
            return Made("the weights", "pytorch")

        self._add_small_files(self._bases())
        self._write_model(sets["model"], config)
        return self._model(config, "the model")

    def _config_of_base(self) -> dict[str, Any] | None:
        """Take the config that the checkpoint lacks from the base. A model that is not transformers' has neither."""
        for _, folder in bases.reachable(self._bases()):
            return _json_in(folder / CONFIG)
        if self._wishes.base is not None:
            raise ValueError(f"--base {self._wishes.base} cannot be read, or has no {CONFIG}")
        if self._layout.kind is Kind.FSDP and ORIGIN not in self._source.files:
            raise ValueError(f"the checkpoint has no {CONFIG}, and does not name its base model. {GIVE_BASE}")
        return None

    def _read_weights(self, config: dict[str, Any] | None) -> dict[str, "Weights"]:
        """Open each set of weights that the checkpoint has. Only a loop's own state can have several."""
        import torch

        from raytrack.export import pickles, shards, tensors
        from raytrack.state.objects import plain_name

        source = self._weights
        names = self._layout.weights
        kind = self._layout.kind
        weights: Weights = {}
        if kind is Kind.STATE:
            return shards.of_state(source)
        if kind is Kind.FSDP:
            weights = shards.of_fsdp(source)
        elif kind is Kind.ZERO:
            weights = shards.of_zero(source, names, getattr(torch, (config or {}).get("dtype") or "", None))
        elif kind is Kind.VERL:
            weights = shards.of_verl(source, names)
        elif kind is Kind.LIGHTNING:
            weights = pickles.weights_in(source.on_disk(names) / names[0], "state_dict")
        else:
            folder = source.on_disk(names)
            read = {Kind.PICKLES: pickles.weights_in, Kind.SAFETENSORS: tensors.mapped}[kind]
            for name in names:
                weights |= read(folder / name)
        if not weights:
            raise ValueError(f"{source.folder.path} has no weights")
        if config is not None:
            weights = {plain_name(name): weight for name, weight in weights.items()}
        return {"model": weights}

    def _write_model(self, weights: "Weights", config: dict[str, Any]) -> None:
        from raytrack.export import models

        models.silence()
        models.write(weights, config, self._folder, self._scratch, self._source.progress)

    def _model(self, config: dict[str, Any], what: str, base: Base | None = None) -> Made:
        architectures = config.get("architectures") or [None]
        return Made(what, "transformers", architectures[0], base or next(iter(self._bases()), None))

    # With one.

    def _staged_adapter(self, weights: "Weights | None" = None) -> Path:
        """Make a local folder of the adapter alone, as PEFT saves it."""
        adapter = self._scratch / "adapter"
        adapter.mkdir(parents=True)
        (adapter / ADAPTER_CONFIG).write_text(json.dumps(self._adapter_config, indent=2))
        if self._layout.weights == [ADAPTER_WEIGHTS]:
            self._weights.copy_checked({ADAPTER_WEIGHTS: ADAPTER_WEIGHTS}, adapter)
            _require_safetensors(adapter, [ADAPTER_WEIGHTS])
            return adapter

        from raytrack.export import adapters, tensors

        if weights is None:
            weights = self._read_weights({})["model"]
        saved = adapters.as_saved(weights, self._origin.adapter)
        tensors.write_checked(saved, adapter, self._source.progress, "adapter_model")
        return adapter

    def _of_verl_adapter(self) -> Made:
        """verl stores the base in the same shards, unless it was told to save the adapter alone."""
        from raytrack.export import adapters

        adapter, base_weights = adapters.parted(self._read_weights({})["model"])
        self._adapter_config = adapters.config_of_verl(adapter, self._weights.json("lora_train_meta.json") or {})
        staged = self._staged_adapter(adapter)
        if not base_weights or self._wishes.keep_adapter or self._wishes.base:
            return self._of_adapter(staged)

        from raytrack.export import models

        stored = self._scratch / "base"
        stored.mkdir()
        models.silence()
        models.write(base_weights, self._described.json(CONFIG) or {}, stored, self._scratch, self._source.progress)
        made = self._merge(staged, [Base(str(stored), is_folder=True)])
        return replace(made, base=next(iter(self._bases()), None))

    def _of_adapter(self, adapter: Path) -> Made:
        candidates = self._bases()
        if not self._wishes.keep_adapter:
            made = self._merge(adapter, candidates)
            if not self._origin.samples:
                self._remarks.append(f"This checkpoint cannot show whether {made.base} has changed since training.")
            return made
        config = dict(self._adapter_config or {})
        base = next(iter(candidates), None)
        if len(candidates) > 1:
            base = self._trained_on(adapter, candidates) or base
        if base is not None:  # So that it loads from any folder, and on the same commit.
            config["base_model_name_or_path"] = base.name
            config["revision"] = base.revision
        for path in adapter.iterdir():
            path.rename(self._folder / path.name)
        (self._folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        self._add_small_files(candidates)
        (self._folder / CONFIG).unlink(missing_ok=True)  # With it, the folder would pass for a whole model.
        return Made("the adapter", "peft", base=base)

    def _trained_on(self, adapter: Path, candidates: list[Base]) -> Base | None:
        """Tell which of several commits or folders the base is, by trying the adapter on each."""
        with suppress(ValueError):  # It cannot be merged, which may be why it is kept apart.
            base, _ = self._on_its_base(adapter, candidates)
            return base
        return None

    def _merge(self, adapter: Path, candidates: list[Base]) -> Made:
        base, merged = self._on_its_base(adapter, candidates)
        self._add_small_files([base])
        self._write_model(merged.weights, merged.config)
        if "quantization_config" in (self._origin.config or {}):
            self._remarks.append("The adapter was trained on a quantized base, and is merged into the full one.")
        return self._model(merged.config, "the merged model", base)

    def _on_its_base(self, adapter: Path, candidates: list[Base]) -> tuple[Base, "Merged"]:
        """Put the adapter on the first candidate that is the model it was trained on."""
        self._source.progress.step("Loading the base model")
        from raytrack.export import merging, models

        models.silence()
        problems = []
        for base, folder in bases.reachable(candidates):
            try:
                return base, merging.merge(adapter, base, _json_in(folder / CONFIG), self._origin, self._scratch)
            except merging.WrongBase as problem:
                problems.append(problem)
        if problems:
            raise problems[0]
        if not candidates:
            raise ValueError(f"the adapter does not name its base model. {GIVE_BASE}")
        raise ValueError(f"the adapter's base model, {candidates[0]}, cannot be found. {GIVE_BASE}")

    # For both.

    def _bases(self) -> list[Base]:
        if self._wishes.base is not None:
            return [self._wishes.base]
        origin = self._origin
        of_adapter = self._adapter_config or {}
        of_verl = {}
        if self._layout.root.startswith("actor"):
            of_verl = self._source.json("raytrack.json") or {}
        name = origin.base or of_adapter.get("base_model_name_or_path") or of_verl.get("model")
        revisions = origin.revisions
        if not revisions and of_adapter.get("revision") and not origin.base_folder:
            revisions = [of_adapter["revision"]]
        projects = [*self._wishes.projects, os.getcwd()]
        return bases.candidates(name or self._wishes.named_base, origin.base_folder, revisions, projects)

    def _add_small_files(self, candidates: list[Base]) -> None:
        """Copy what goes with the weights, and take from the base what the checkpoint lacks."""
        folder = self._folder
        self._described.copy(layouts.beside_the_weights(self._described.files), folder)
        if self._origin.generation_config and not (folder / GENERATION_CONFIG).exists():
            (folder / GENERATION_CONFIG).write_text(json.dumps(self._origin.generation_config, indent=2) + "\n")
        has_tokenizer = _has_tokenizer(folder)
        if has_tokenizer and (self._adapter_config is None or (folder / GENERATION_CONFIG).exists()):
            return
        for _, of_base in bases.reachable(candidates):
            names = [GENERATION_CONFIG]
            if not has_tokenizer:
                names += layouts.of_a_tokenizer(_files_in(of_base))
            for name in names:
                if (of_base / name).is_file() and not (folder / name).exists():
                    (folder / name).parent.mkdir(exist_ok=True)
                    shutil.copyfile(of_base / name, folder / name)
            break
        if not _has_tokenizer(folder):
            self._remarks.append(f"There is no tokenizer in the checkpoint, and none was found in a base. {GIVE_BASE}")


def _has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in TOKENIZER)


def _files_in(base: Path) -> list[str]:
    return [path.relative_to(base).as_posix() for path in [*base.glob("*"), *base.glob("additional_chat_templates/*")]]


def _json_in(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_text()))


def _require_safetensors(folder: Path, names: list[str]) -> None:
    """Refuse a file that safetensors cannot open, or that has only what ZeRO-3 leaves in place of the weights."""
    from safetensors import SafetensorError, safe_open

    for name in names:
        try:
            with safe_open(folder / name, "numpy") as file:
                keys = file.keys()
                shapes = [file.get_slice(key).get_shape() for key in keys]
        except SafetensorError as error:
            raise ValueError(f"the checkpoint's {name} is damaged: {error}") from None
        if 2 * shapes.count([0]) >= len(shapes):
            raise ValueError(f"the checkpoint's {name} has empty weights: it was saved without gathering the shards")
