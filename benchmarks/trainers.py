"""What ``fit`` adds to a training step, beside the bare trainer in the same trial.

Each trainer trains a 4-layer GPT-2 in a Tune function, bare and with ``fit``, once in each order. A step is timed
from one optimizer step to the next, and neither side saves or evaluates until its end. The step's own noise is larger
than the difference. So the time from a step's end to the next one's start, which holds the report, is shown too.
"""

import tempfile
import time
from statistics import median

from ray import tune

import raytrack
from benchmarks.common import start_ray, table

STEPS = 12


def model():
    from transformers import GPT2Config, GPT2LMHeadModel

    from tests.integrations.tiny import WORDS

    ids = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 1, "vocab_size": len(WORDS)}
    return GPT2LMHeadModel(GPT2Config(n_embd=256, n_layer=4, n_head=4, n_positions=128, **ids))


def hugging_face(kind, folder, with_fit, began, ended):
    from transformers import Trainer, TrainerCallback, TrainingArguments
    from trl import GRPOConfig, GRPOTrainer

    from tests.integrations import tiny

    class Clock(TrainerCallback):
        def on_optimizer_step(self, *arguments, **given):
            ended.append(time.perf_counter())

    options = {"max_steps": STEPS, "save_strategy": "no", "per_device_train_batch_size": 16, **tiny.QUIET}
    if kind == "trl":
        arguments = GRPOConfig(folder, max_completion_length=24, generation_kwargs={"min_new_tokens": 24}, **options)
        trainer = GRPOTrainer(model(), tiny.says_yes, arguments, tiny.prompts(64), processing_class=tiny.tokenizer())
    else:
        rows = [dict.fromkeys(["input_ids", "labels"], [4] * 64)] * 16 * STEPS
        trainer = Trainer(model(), TrainingArguments(folder, **options), train_dataset=rows)
    trainer.add_callback(Clock)
    watch(trainer.model.transformer.wte, began, ended)
    getattr(raytrack.integrations, kind).fit(trainer) if with_fit else trainer.train()


def lightning(kind, folder, with_fit, began, ended):
    import lightning
    import torch

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model()

        def training_step(self, batch):
            loss = self.model(batch, labels=batch).loss
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            optimizer.register_step_post_hook(lambda *_: ended.append(time.perf_counter()))
            return optimizer

    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False)
    trainer = lightning.Trainer(default_root_dir=folder, max_epochs=1, accelerator="cpu", **quiet)
    module, data = Module(), torch.utils.data.DataLoader(torch.full((16 * STEPS, 64), 4), 16)
    watch(module.model.transformer.wte, began, ended)
    raytrack.integrations.lightning.fit(trainer, module, data) if with_fit else trainer.fit(module, data)


def watch(first_layer, began, ended):
    def note(*_):
        if len(began) < len(ended):
            began.append(time.perf_counter())

    first_layer.register_forward_pre_hook(note)


def train(config):
    """A trial runs one fit, as a second would resume from the first."""
    run, times = lightning if config["kind"] == "lightning" else hugging_face, {}
    for with_fit in (config["fit_first"], not config["fit_first"]):
        began, ended = [], []
        with tempfile.TemporaryDirectory() as folder:
            run(config["kind"], folder, with_fit, began, ended)
        steps = range(2, STEPS - 1)
        times[f"step{with_fit}"] = [ended[at + 1] - ended[at] for at in steps]
        times[f"between{with_fit}"] = [began[at] - ended[at] for at in steps]
    tune.report(times)


def main():
    start_ray()
    kinds, rows = ["trl", "transformers", "lightning"], []
    config = {"kind": tune.grid_search(kinds), "fit_first": tune.grid_search([False, True])}
    options = {"max_concurrent_trials": 1, "reuse_actors": True, "verbose": 0}
    with tempfile.TemporaryDirectory() as root:
        trials = tune.run(
            train, config=config, storage_path=root, callbacks=[raytrack.TrackingCallback()], **options
        ).trials
    for kind in kinds:
        results = [trial.last_result for trial in trials if trial.config["kind"] == kind]
        names = ("stepFalse", "stepTrue", "betweenFalse", "betweenTrue")
        bare, ours, bare_gap, our_gap = (1000 * median(t for one in results for t in one[name]) for name in names)
        added = our_gap - bare_gap
        rows.append(
            [kind, f"{bare:.0f} ms", f"{ours:.0f} ms", f"{ours / bare - 1:+.1%}", f"{added:.1f} ms, {added / bare:.1%}"]
        )
    table(rows, ["trainer", "bare step", "with fit", "difference", "added between steps"])


if __name__ == "__main__":
    main()
