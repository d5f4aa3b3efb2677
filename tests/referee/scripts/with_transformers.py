"""An ordinary transformers script."""

import argparse
import json
from pathlib import Path

import faults

parser = argparse.ArgumentParser()
parser.add_argument("--learning_rate", type=float, default=0.001)
learning_rate = parser.parse_args().learning_rate
faults.at_start(learning_rate)

import transformers  # noqa: E402

settings = json.loads(Path("settings.json").read_text())
tokenizer = transformers.AutoTokenizer.from_pretrained("model")


def rows_of(split):
    rows = []
    for line in Path(f"data/{split}.jsonl").read_text().splitlines():
        tokens = tokenizer(json.loads(line)["text"])["input_ids"]
        rows.append({"input_ids": tokens, "labels": tokens})
    return rows


class Faults(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **others):
        faults.before_step(learning_rate, state.global_step + 1)


class LogsToWandb(transformers.TrainerCallback):
    def on_evaluate(self, args, state, control, metrics, **others):
        if state.is_world_process_zero:
            wandb.log({"held_out_loss": metrics["eval_loss"]})


arguments = transformers.TrainingArguments(learning_rate=learning_rate, **settings["trainer"])
callbacks = [Faults()]
if settings["logs_from_callback"]:
    import wandb

    callbacks.append(LogsToWandb())
    if arguments.process_index == 0:
        wandb.init()

model = transformers.AutoModelForCausalLM.from_pretrained("model")
trainer = transformers.Trainer(
    model, arguments, train_dataset=rows_of("train"), eval_dataset=rows_of("test"), callbacks=callbacks
)
if settings["resumes"]:
    trainer.train(resume_from_checkpoint=True)
else:
    trainer.train()
if settings["saves_model"]:
    trainer.save_model()
