"""Whole models, Lightning's checkpoints, states and shards."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks import sharding
from raytrack.export import tensors
from raytrack.state import streams
from tests.export.rig import (
    TEMPLATE,
    assert_same_outputs,
    assert_same_weights,
    export,
    files,
    last_checkpoint,
    llama,
    loaded,
    names,
    refusal,
    sweep_of,
    trained,
)
from tests.integrations import tiny
from tests.state import saving

transformers = pytest.importorskip("transformers")
SMALL_FILES = [
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
]


def test_a_trainers_model_comes_without_its_training_and_with_its_bases_tokenizer(monkeypatch):
    llama("base", dtype=torch.bfloat16, tie_word_embeddings=True)
    model = loaded("base")
    sweep_of(trained(model))
    monkeypatch.chdir(files("elsewhere"))
    export(experiment="../runs")
    assert names() == sorted(["README.md", "model.safetensors", *SMALL_FILES])
    assert_same_weights(loaded().state_dict(), model.state_dict())
    assert transformers.AutoTokenizer.from_pretrained("out").chat_template == TEMPLATE


def test_a_model_in_several_files_keeps_them_and_says_that_it_has_no_tokenizer():
    model = llama()
    model.save_pretrained("saved", max_shard_size="8KB")
    sweep_of("saved")
    assert "There is no tokenizer" in export()
    assert_same_weights(loaded().state_dict(), model.state_dict())


@pytest.mark.parametrize("damage", ["damaged", "empty weights"])
def test_weights_that_would_not_load_are_refused(damage):
    llama("saved")
    save_file({"lm_head.weight": torch.empty(0)}, "saved/model.safetensors")
    if damage == "damaged":
        files("saved", **{"model.safetensors": "cut"})
    sweep_of("saved")
    assert damage in refusal()


def save_pickled(model, state=None):
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained("saved")
    torch.save(state or model.state_dict(), "saved/pytorch_model.bin")
    sweep_of("saved")


@pytest.mark.parametrize(
    "options", [{"tie_word_embeddings": True}, {"kind": "Mixtral", "num_local_experts": 2}, {"dtype": torch.bfloat16}]
)
def test_a_state_dict_is_written_as_save_pretrained_would(options):
    model = llama("expected", **options)
    save_pickled(model)
    export()
    assert_same_weights(load_file("out/model.safetensors"), load_file("expected/model.safetensors"))
    assert_same_weights(loaded().state_dict(), model.state_dict())


def test_large_weights_go_in_several_files(monkeypatch):
    monkeypatch.setattr(tensors, "FILE_BYTES", 8000)
    monkeypatch.setattr(tensors, "BLOCK_BYTES", 100)
    model = llama()
    save_pickled(model)
    export()
    assert "model.safetensors.index.json" in names()
    assert_same_weights(loaded().state_dict(), model.state_dict())


def test_a_state_dict_that_lacks_a_weight_is_refused():
    model = llama()
    save_pickled(model, {name: weight for name, weight in model.state_dict().items() if name != "model.norm.weight"})
    assert "they lack 'model.norm.weight'" in refusal()


def test_a_weight_that_is_written_wrongly_is_caught(monkeypatch):
    append = tensors._append

    def onto_a_bad_disk(tensor, file, progress):
        append(tensor * 2, file, progress)
        return tensors.digest_of(tensor)

    save_pickled(llama())
    monkeypatch.setattr(tensors, "_append", onto_a_bad_disk)
    assert "differs from the checkpoint's" in refusal()


def test_lightning_gives_its_weights(tmp_path):
    integration = pytest.importorskip("raytrack.integrations.lightning")
    trainer, module, *loaders = tiny.lightning_run(tmp_path / "output", max_epochs=1)
    sweep_of(last_checkpoint(integration.fit, trainer, module, *loaders))
    export()
    assert names() == ["README.md", "model.safetensors"]
    assert_same_weights(load_file("out/model.safetensors"), module.state_dict())


class Setting:
    """A script's own object, whose pickle makes a file when it is loaded."""

    def __reduce__(self):
        return open, ("was unpickled", "w")


def test_the_objects_beside_lightnings_weights_are_not_unpickled_and_a_base_makes_a_model_of_them():
    llama("base")
    model = llama(seed=1)
    state = {f"net.{name}": weight for name, weight in model.state_dict().items()}
    torch.save({"hyper_parameters": {"it": Setting()}, "state_dict": state}, Path(files("saved"), "checkpoint.ckpt"))
    sweep_of("saved")
    export("--base", "base")
    assert not Path("was unpickled").exists()
    assert_same_weights(loaded().state_dict(), model.state_dict())


def test_a_state_gives_each_of_its_models_and_its_optimizers_are_not_read(monkeypatch):
    run = saving.train(saving.run_of(saving.network(0)), 2)
    critic = torch.nn.BatchNorm1d(3)
    saving.save({**run, "critic": critic, "plain": run["optimizer"].state_dict()}, Path("saved").resolve())
    sweep_of("saved")
    read = []
    read_data = streams.Reader.read_data

    def noting(reader, plan, planner):
        read.extend(item.storage_index.fqn for item in plan.items)
        return read_data(reader, plan, planner)

    monkeypatch.setattr(streams.Reader, "read_data", noting)
    export()
    assert names() == ["README.md", "critic.safetensors", "model.safetensors"]
    assert_same_weights(load_file("out/model.safetensors"), run["model"].state_dict())
    assert_same_weights(load_file("out/critic.safetensors"), critic.state_dict())
    assert {name.partition(".")[0] for name in read} == {"model", "critic"}


def test_a_state_without_weights_is_copied():
    saving.save({"step": 3}, Path("saved").resolve())
    sweep_of("saved")
    export()
    assert names() == sorted(["README.md", *names("saved")])


def test_megatron_gives_its_hugging_face_copy_or_names_verls_merger():
    files("saved/actor/model/dist_ckpt", **{"__0_0.distcp": "shard"})
    sweep_of("saved", "shards")
    assert "verl.model_merger merge --backend megatron" in refusal(experiment="shards")
    model = llama("saved/actor/model/huggingface")
    sweep_of("saved")
    export()
    assert_same_weights(loaded().state_dict(), model.state_dict())


@pytest.fixture(scope="module")
def shards(local_only, tmp_path_factory):
    """A tied model of bfloat16, whose vocabulary does not divide by two, as two ranks of each library save it."""
    folder = tmp_path_factory.mktemp("shards")
    llama(folder / "base", tie_word_embeddings=True, vocab_size=13, dtype=torch.bfloat16)
    kinds = ["fsdp"]
    if sharding.is_installed("verl"):
        kinds += ["verl", "verl_lora"]
    if sharding.is_installed("deepspeed"):
        kinds.append("zero3")
    sharding.save(folder / "base", folder, kinds)
    return folder


def sweep_of_shards(shards, kind, monkeypatch):
    if not (shards / kind).exists():
        pytest.skip(f"the library for {kind} is not installed")
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    monkeypatch.setattr("sys.path", [*sys.path, f"{sys.prefix}/deepspeed"])
    sweep_of(shards / kind, config={"model_name_or_path": str(shards / "base")})


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["fsdp", "verl", "zero3"])
def test_shards_are_joined_to_the_model_that_was_split(shards, kind, monkeypatch):
    sweep_of_shards(shards, kind, monkeypatch)
    monkeypatch.setattr("raytrack.export.shards.BLOCK_BYTES", 100)
    export()
    assert names() == sorted(["README.md", "model.safetensors", *SMALL_FILES])
    assert_same_weights(load_file("out/model.safetensors"), load_file(shards / "base/model.safetensors"))
    assert loaded().dtype is torch.bfloat16


@pytest.mark.slow
def test_verls_lora_is_merged_into_the_base_in_its_shards_or_kept_apart(shards, monkeypatch):
    sweep_of_shards(shards, "verl_lora", monkeypatch)
    expected = sharding.with_lora(loaded(shards / "base"))
    export("--adapter", folder="apart")
    assert_same_outputs(transformers.AutoModelForCausalLM.from_pretrained("apart").float(), expected.float())
    export()
    assert_same_weights(loaded().state_dict(), expected.merge_and_unload().bfloat16().state_dict())


@pytest.mark.slow
def test_shards_of_an_earlier_release_take_their_config_from_the_base(shards):
    shutil.copytree(shards / "fsdp", "saved")
    Path("saved/config.json").unlink()
    sweep_of(files("saved", **{"trainer_state.json": json.dumps({})}))
    assert "Give --base" in refusal()
    export("--base", str(shards / "base"))
    assert_same_weights(loaded().state_dict(), loaded(shards / "base").state_dict())
