"""The setups that must resume exactly. Each function makes a trainer, and gives its model and how to fit it."""

import random
from functools import partial

import lightning.pytorch as lightning
import numpy as np
import torch
import transformers
from datasets import Dataset
from lightning.pytorch import callbacks
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import raytrack
from tests.integrations import tiny

SMALL = {"vocab_size": 12, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def model_of(kind, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL, pad_token_id=0, eos_token_id=1, bos_token_id=1, **options)
    return transformers.AutoModelForCausalLM.from_config(config)


def lora(**options):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, lora_dropout=0.1, target_modules=["q_proj"], task_type="CAUSAL_LM", **options)
    return get_peft_model(model_of("llama"), config)


def added_adapter():
    from peft import LoraConfig

    model = model_of("llama")
    model.add_adapter(LoraConfig(r=2, target_modules=["q_proj"]))
    return model


def prompt_tuning():
    from peft import PromptTuningConfig, get_peft_model

    return get_peft_model(model_of("llama"), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))


qwen_moe = partial(
    model_of,
    "qwen3_moe",
    num_key_value_heads=2,
    head_dim=4,
    moe_intermediate_size=4,
    num_experts=4,
    num_experts_per_tok=2,
)
mixtral = partial(model_of, "mixtral", num_key_value_heads=2, num_local_experts=4)


def rows(count=6):
    return [dict.fromkeys(["input_ids", "labels"], (4 + at % 8, 2 + at % 2, 11 - at, 1)) for at in range(count)]


class Stream(IterableDataset):
    def __init__(self, items, shuffle=None):
        self.items, self.shuffle = items, shuffle

    def __iter__(self):
        return iter(self.items if self.shuffle is None else [self.items[at] for at in self.shuffle(len(self.items))])


class Rotating(Stream):
    """It counts its own epochs."""

    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter([*self.items[self.passes :], *self.items[: self.passes]])


def noisy(batch, draw=None):
    batch = transformers.default_data_collator(batch)
    batch["input_ids"][:, 0] = (
        draw() if draw else (random.randrange(8) + np.random.randint(8) + torch.randint(8, ())) % 8
    )
    return batch


def seeded_collator():
    generator = np.random.default_rng(0)
    return lambda batch: noisy(batch, partial(generator.integers, 8))


def masking():
    tokenizer = tiny.tokenizer()
    tokenizer.mask_token = "yes"
    return transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.9, seed=1)


class EachEpoch(transformers.TrainerCallback):
    def on_epoch_begin(self, args, state, control, model, **given):
        model.transformer.drop.p += 0.1

    def on_epoch_end(self, args, state, control, model, **given):
        model.transformer.wpe.requires_grad_(False)


def supervised(folder, model=tiny.language_model, data=rows, collator=lambda: None, hooks=(), **options):
    options = {"max_steps": 7, "per_device_train_batch_size": 2, "eval_strategy": "steps", "eval_steps": 2, **options}
    arguments = transformers.TrainingArguments(str(folder), **{"learning_rate": 0.01, **tiny.QUIET, **options})
    trainer = transformers.Trainer(model(), arguments, collator(), data(), rows(2), callbacks=list(hooks))
    return trainer.model, partial(raytrack.integrations.transformers.fit, trainer)


def reinforced(folder, **options):
    trainer = tiny.reinforced(folder, **{"max_steps": 5, "eval_strategy": "steps", "eval_steps": 2, **options})
    return trainer.model, partial(raytrack.integrations.trl.fit, trainer)


def lit(folder, loader=None, hooks=list, **options):
    trainer, module, data, held_out = tiny.lightning_run(folder, callbacks=hooks(), **options)
    random.seed(0)
    return module, partial(
        raytrack.integrations.lightning.fit, trainer, module, loader(data.dataset) if loader else data, held_out
    )


def jitter(batch):
    return torch.stack(batch) + torch.rand(()) + random.random()


def each_epoch():
    def start(trainer, module):
        module.layers[1].p *= 0.5
        module.layers[0].requires_grad_(trainer.current_epoch != 1)
        module.layers[1].train(trainer.current_epoch != 2)

    return [callbacks.LambdaCallback(on_train_epoch_start=start)]


def own_generator(data):
    return DataLoader(data, 2, shuffle=True, generator=torch.Generator().manual_seed(1))


class Unfreezing(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.layers[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.make_trainable(module.layers[0])


def two_loaders(folder):
    module, fit = lit(folder, lambda data: [DataLoader(data, 2, True), DataLoader(data, 5, True)])
    step = module.training_step
    type(module).training_step = lambda self, batch: step(torch.cat(batch))
    return module, fit


def in_background(folder):
    return lit(folder, plugins=[lightning.plugins.AsyncCheckpointIO()])


CELLS = {
    "transformers": {
        "tied weights, dropout": supervised,
        "Qwen3-MoE": partial(supervised, model=qwen_moe),
        "Mixtral": partial(supervised, model=mixtral),
        "GPT-NeoX": partial(supervised, model=partial(model_of, "gpt_neox")),
        "LoRA": partial(supervised, model=lora),
        "DoRA with `modules_to_save`": partial(
            supervised, model=partial(lora, use_dora=True, modules_to_save=["norm"])
        ),
        "`add_adapter`": partial(supervised, model=added_adapter),
        "prompt tuning": partial(supervised, model=prompt_tuning),
        "a stream": partial(supervised, data=lambda: Stream(rows())),
        "a shuffled stream": partial(
            supervised, data=lambda: Dataset.from_list(rows()).to_iterable_dataset(2).shuffle(0)
        ),
        "a stream that counts its epochs": partial(supervised, data=lambda: Rotating(rows())),
        "a stream that draws its order": partial(
            supervised, data=lambda: Stream(rows(5), np.random.permutation), gradient_accumulation_steps=2
        ),
        "a random collator": partial(supervised, data=partial(rows, 10), collator=lambda: noisy),
        "a collator with its own generator": partial(supervised, collator=seeded_collator),
        "seeded masking": partial(supervised, collator=masking),
        "loader workers": partial(supervised, collator=lambda: noisy, dataloader_num_workers=1, max_steps=5),
        "uneven accumulation": partial(supervised, collator=lambda: noisy, gradient_accumulation_steps=2),
        "epoch callbacks": partial(supervised, hooks=[EachEpoch]),
        "saves by epoch": partial(supervised, hooks=[EachEpoch], eval_strategy="epoch", save_strategy="epoch"),
    },
    "TRL": {
        "GRPO": reinforced,
        "RLOO": partial(reinforced, kind="RLOO"),
        "Qwen3-MoE": partial(reinforced, model=qwen_moe),
        "LoRA with a KL term": partial(reinforced, model=lora, beta=0.1),
        "a stream": partial(reinforced, data=lambda: tiny.prompts(6).to_iterable_dataset()),
    },
    "Lightning": {
        "shuffling, dropout": lit,
        "`GradientAccumulationScheduler`": partial(
            lit,
            hooks=lambda: [callbacks.GradientAccumulationScheduler({0: 1, 1: 2})],
            accumulate_grad_batches=1,
            max_epochs=2,
        ),
        "epoch callbacks": partial(lit, hooks=each_epoch),
        "`BaseFinetuning`": partial(lit, hooks=lambda: [Unfreezing()]),
        "`StochasticWeightAveraging`": partial(
            lit, hooks=lambda: [callbacks.StochasticWeightAveraging(0.01, 2, 2)], max_epochs=4, max_steps=8
        ),
        "`AsyncCheckpointIO`": in_background,
        "a sampler with its own generator": partial(lit, loader=own_generator),
        "a random collator": partial(
            lit, loader=lambda data: DataLoader(data, 2, True, collate_fn=jitter), val_check_interval=2
        ),
        "loader workers": partial(
            lit, loader=lambda data: DataLoader(data, 2, True, collate_fn=jitter, num_workers=1), max_epochs=2
        ),
        "a stream": partial(lit, loader=lambda data: DataLoader(Rotating(list(data)), 2, collate_fn=jitter)),
        "loaders of two lengths": two_loaders,
        "`StatefulDataLoader`": partial(lit, loader=lambda data: StatefulDataLoader(data, 2, True, collate_fn=jitter)),
        "a stateful stream": partial(
            lit, loader=lambda data: StatefulDataLoader(Stream(list(data)), 2, collate_fn=jitter)
        ),
    },
}
