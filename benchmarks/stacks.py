"""What ``--trainer`` adds to a step and to a save under ZeRO-3 and FSDP2, beside the same program run alone.

Two CPU ranks train a Llama of 8 layers. For the step it is narrow, and a sleep in the forward pass stands for a GPU's
half a second. For the save it is wide, and saved at every second step. The gap runs from the end of an optimizer step
to the next forward pass, on rank 0, and holds the report and any save. Each side runs first in turn.
"""

import json
import os
import subprocess
import tempfile
from pathlib import Path
from statistics import median

from ray import tune

import raytrack
from benchmarks.common import start_ray, table
from tests.stacks import launchers
from tests.stacks.project import as_words

PROGRAM = """
import json, sys, time
import torch, transformers

width, step_seconds, file = int(sys.argv[1]), float(sys.argv[2]), sys.argv[3]
[arguments] = transformers.HfArgumentParser(transformers.TrainingArguments).parse_args_into_dataclasses(sys.argv[4:])
sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": 8, "num_attention_heads": 2}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes))
began, ended = [], []


def begin(*_):
    began.append(time.perf_counter())
    time.sleep(step_seconds)


class Clock(transformers.TrainerCallback):
    def on_optimizer_step(self, *arguments, **objects):
        ended.append(time.perf_counter())


model.register_forward_pre_hook(begin)
rows = [dict.fromkeys(["input_ids", "labels"], torch.arange(4))] * 256
transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Clock]).train()
if arguments.process_index == 0:
    steps = [later - earlier for earlier, later in zip(ended, ended[1:])]
    gaps = [start - end for end, start in zip(ended, began[1:])]
    print(json.dumps({"steps": steps, "gaps": gaps}), file=open(file, "a"))
"""
STACKS = {"ZeRO-3": "zero3", "FSDP2": "fsdp2", "FSDP2, sharded": "fsdp2_sharded"}
COMMON = {"output_dir": "output", "per_device_train_batch_size": 1, "logging_steps": 1, "disable_tqdm": True}
STEP_SECONDS = 0.4  # The narrow model's own work comes on top.
FOR_THE_STEP = (16, STEP_SECONDS, {"max_steps": 20, "save_strategy": "no"})
FOR_THE_SAVE = (384, 0, {"max_steps": 9, "save_steps": 2})


def compare(launcher, stack, width, step_seconds, settings):
    """Return the runs alone, and those as a trial."""
    home = os.getcwd()
    with tempfile.TemporaryDirectory() as root:
        Path(root, "train.py").write_text(PROGRAM)
        options = as_words(COMMON | launchers.settings_of(stack) | settings)

        def command(file):
            return [*launcher, "train.py", str(width), str(step_seconds), file, *options]

        def alone():
            subprocess.run(command("alone"), cwd=root, check=True, capture_output=True)

        def as_a_trial():
            os.chdir(root)
            trainable = raytrack.as_command(command("trial"), trainer="transformers")
            os.chdir(home)
            tune.run(trainable, storage_path=root, callbacks=[raytrack.TrackingCallback()], verbose=0)

        for run in (alone, as_a_trial, as_a_trial, alone):
            run()
        return [list(map(json.loads, Path(root, file).read_text().splitlines())) for file in ("alone", "trial")]


def middle(runs, name, which):
    return median(seconds for run in runs for seconds in run[name][which])


def step_row(name, alone, tracked):
    warmed_up = slice(2, None)
    bare, ours = (middle(runs, "steps", warmed_up) for runs in (alone, tracked))
    added = middle(tracked, "gaps", warmed_up) - middle(alone, "gaps", warmed_up)
    result = f"{ours / bare - 1:+.1%}; {1000 * added:.1f} ms in the gap, or {added / bare:.1%}"
    return [f"{name}: a step", f"{1000 * ours:.0f} ms", f"{1000 * bare:.0f} ms", result]


def save_row(name, alone, tracked):
    with_a_save = slice(1, None, 2)
    bare, ours = (middle(runs, "gaps", with_a_save) for runs in (alone, tracked))
    return [f"{name}: a save", f"{1000 * ours:.0f} ms", f"{1000 * bare:.0f} ms", f"{ours / bare:.2f}x"]


def main():
    start_ray()
    stacks = dict(STACKS)
    if launchers.has_deepspeed():
        os.environ.update(launchers.deepspeed_variables(os.environ["PYTHONPATH"]))
    else:
        print("There is no DeepSpeed to measure; `make deepspeed` installs it.\n")
        del stacks["ZeRO-3"]
    rows = []
    with launchers.warm(launchers.has_deepspeed()) as launcher:
        for name, stack in stacks.items():
            if not stack.endswith("_sharded"):  # Its steps are those of FSDP2.
                rows.append(step_row(name, *compare(launcher, stack, *FOR_THE_STEP)))
            rows.append(save_row(name, *compare(launcher, stack, *FOR_THE_SAVE)))
    table(rows)


if __name__ == "__main__":
    main()
