"""An adapter is merged into the very model that it was trained on."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from raytrack.results.model_origin import ORIGIN
from tests.export.rig import (
    assert_same_outputs,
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

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def lora(model, **options):
    settings = {"r": 2, "lora_alpha": 6, "target_modules": ["q_proj", "up_proj"], "task_type": "CAUSAL_LM", **options}
    return peft.get_peft_model(model, peft.LoraConfig(**settings))


def sweep_that_trains(model, recorded=True):
    """Without ``recorded``, the checkpoint is as earlier releases saved it."""
    checkpoint = trained(model)
    if not recorded:
        (checkpoint / ORIGIN).unlink()
    sweep_of(checkpoint)
    return model


@pytest.mark.parametrize(
    ("of_base", "of_adapter"),
    [
        ({}, {}),
        ({}, {"use_dora": True, "use_rslora": True}),
        ({}, {"init_lora_weights": "pissa"}),
        ({"attention_bias": True}, {"bias": "all"}),
        ({"tie_word_embeddings": True}, {}),
        ({"tie_word_embeddings": True}, {"modules_to_save": ["lm_head", "norm"]}),
        ({"tie_word_embeddings": True}, {"target_modules": ["lm_head", "embed_tokens"]}),
        ({"tie_word_embeddings": True}, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ({"tie_word_embeddings": True}, {"trainable_token_indices": [2, 4]}),
        ({"kind": "Mixtral", "num_local_experts": 2}, {"target_parameters": ["gate_up_proj", "experts.down_proj"]}),
    ],
    ids=str,
)
def test_the_merged_model_computes_what_the_trained_one_did(of_base, of_adapter, monkeypatch):
    llama("base", **of_base)
    model = sweep_that_trains(lora(loaded("base"), **of_adapter))
    monkeypatch.chdir(files("elsewhere"))
    llama("base", seed=1)  # Another model of the same relative name.
    export(experiment="../runs")
    assert "adapter_config.json" not in names() and "chat_template.jinja" in names()
    assert_same_outputs(loaded(), model, 1e-4)
    assert load_file("out/model.safetensors").keys() >= load_file("../base/model.safetensors").keys()


def test_an_adapter_other_than_lora_is_merged():
    llama("base")
    config = peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"])
    model = sweep_that_trains(peft.get_peft_model(loaded("base"), config))
    export()
    assert_same_outputs(loaded(), model)


def test_the_model_has_the_type_that_it_was_trained_in():
    llama("base", dtype=torch.bfloat16)
    model = sweep_that_trains(lora(loaded("base", dtype=torch.float32), modules_to_save=["lm_head"]))
    export()
    assert loaded().dtype is torch.float32
    assert_same_outputs(loaded(), model)


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize("tied", [True, False])
def test_a_base_that_gained_tokens_is_resized(recorded, tied):
    llama("base", tie_word_embeddings=tied)
    base = loaded("base")
    base.resize_token_embeddings(15, mean_resizing=False)
    model = sweep_that_trains(lora(base), recorded)
    export()
    assert_same_outputs(loaded(), model)


@pytest.mark.parametrize("recorded", [True, False])
def test_a_reward_model_keeps_its_head(recorded):
    llama("base")
    base = transformers.AutoModelForSequenceClassification.from_pretrained("base", num_labels=1)
    model = lora(base, task_type="SEQ_CLS", init_lora_weights=False)
    model.save_pretrained("saved")
    if recorded:
        from raytrack.integrations.huggingface.origin import describe, frozen_samples

        files("saved", **{ORIGIN: json.dumps(vars(describe(model, frozen_samples(model))))})
    sweep_of("saved")
    export()
    assert_same_outputs(loaded(kind="AutoModelForSequenceClassification"), model)


def test_an_adapter_that_transformers_added_is_merged():
    llama("base")
    model = loaded("base")
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"]))
    sweep_that_trains(model)
    export()
    assert_same_outputs(loaded(), model)


def test_trls_reference_adapter_is_left_behind(tmp_path):
    integration = pytest.importorskip("raytrack.integrations.trl")
    tiny.language_model().save_pretrained("base")
    model = lora(loaded("base"), target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
    trainer = tiny.reinforced(tmp_path / "output", model=lambda: model, beta=0.1, max_steps=2, learning_rate=0.1)
    checkpoint = last_checkpoint(integration.fit, trainer, k=2)
    assert (checkpoint / "ref").is_dir()
    sweep_of(checkpoint)
    export()
    assert not Path("out/ref").exists()
    assert_same_outputs(loaded(), model)


def test_an_adapter_that_is_kept_apart_loads_from_any_folder(monkeypatch):
    llama("base")
    model = sweep_that_trains(lora(loaded("base")))
    export("--adapter")
    assert "adapter_model.safetensors" in names() and not {"config.json", "optimizer.pt"} & set(names())
    monkeypatch.chdir("out")
    assert_same_outputs(peft.AutoPeftModelForCausalLM.from_pretrained("."), model)


def test_a_base_that_has_changed_or_gone_is_refused_until_it_is_given():
    llama("base")
    model = sweep_that_trains(lora(loaded("base")))
    Path("base").rename("moved")
    assert "cannot be found. Give --base" in refusal()
    llama("base", seed=1)
    assert "is not the base that the adapter was trained on" in refusal()
    export("--base", "moved")
    assert_same_outputs(loaded(), model)


def test_a_base_that_the_script_changed_in_memory_is_refused():
    llama("base")
    sweep_that_trains(lora(lora(loaded("base"), init_lora_weights=False).merge_and_unload()))
    assert "or the script changed it before training" in refusal()


def test_a_base_that_merging_in_training_has_rounded_is_still_known():
    class Syncs(transformers.TrainerCallback):
        def on_step_end(self, *arguments, model, **objects):
            model.merge_adapter()
            model.unmerge_adapter()

    llama("base", dtype=torch.bfloat16)
    sweep_of(trained(lora(loaded("base")), callbacks=[Syncs()]))
    assert "the merged model" in export()


def test_a_base_of_another_shape_is_refused_for_an_old_checkpoint_too():
    llama("base")
    sweep_that_trains(lora(loaded("base")), recorded=False)
    shutil.rmtree("base")
    llama("base", num_hidden_layers=3)
    assert "does not fit its base" in refusal()


def test_a_base_on_the_hub_is_taken_at_the_commit_that_was_trained_on(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    cache = tmp_path / "hub/models--team--tiny"
    pinned, newest = "b" * 40, "a" * 40
    llama(cache / "snapshots" / pinned)
    llama(cache / "snapshots" / newest, seed=1)
    files(cache / "refs", main=newest)
    model = sweep_that_trains(lora(loaded("team/tiny", revision=pinned)))
    export()
    assert_same_outputs(loaded(), model)
    card = Path("out/README.md").read_text()
    assert "base_model: team/tiny\n" in card and f"team/tiny@{pinned}" in card
    export("--adapter", folder="apart")
    assert json.loads(Path("apart/adapter_config.json").read_text())["revision"] == pinned


def quantize(path, within=None):
    stored = json.loads(Path(path).read_text())
    config = stored.get(within, stored)
    config["quantization_config"] = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    Path(path).write_text(json.dumps(stored))


def test_a_base_that_was_quantized_as_it_loaded_is_merged_in_full_and_one_stored_so_is_refused():
    llama("base")
    model = lora(loaded("base"))
    checkpoint = trained(model)
    quantize(checkpoint / ORIGIN, within="config")
    sweep_of(checkpoint)
    assert "trained on a quantized base" in export(folder="full")
    assert_same_outputs(loaded("full"), model)
    quantize("base/config.json")
    assert "is stored quantized" in refusal()
    export("--adapter")


def test_a_tuned_prompt_can_only_be_kept_apart():
    llama("base")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    peft.get_peft_model(loaded("base"), config).save_pretrained("saved")
    sweep_of("saved")
    assert "Export it with --adapter" in refusal()
    export("--adapter")


def test_a_merge_that_computes_something_else_is_caught(monkeypatch):
    llama("base")
    sweep_that_trains(lora(loaded("base")))
    monkeypatch.setattr(peft.tuners.lora.Linear, "merge", lambda layer: None)
    assert "does not compute what it does with the adapter" in refusal()
