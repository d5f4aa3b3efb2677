"""An ordinary script for transformers' ``Trainer`` or TRL's ``GRPOTrainer``. It knows nothing of raytrack.

Each rank ends by writing ``ended-RATE-RANK.txt``: its real rate at each step, and a digest of its own weights.
"""

import hashlib
import json
import os
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import datasets
import peft
import torch
import transformers
import trl
from torch.distributed.tensor import DTensor

WAIT_SECONDS = 60


@dataclass
class Script:
    lora: bool = False
    die_at: int = 0  # Rank 0 kills itself in this step, once the step before is stored.


class Watch(transformers.TrainerCallback):
    def __init__(self):
        self.rates = {}

    def on_step_begin(self, args, state, control, **objects):
        self.rates[state.global_step + 1] = trainer.optimizer.param_groups[0]["lr"]

    def on_step_end(self, args, state, control, **objects):
        if state.global_step != script.die_at or args.process_index != 0:
            return
        deadline = time.monotonic() + WAIT_SECONDS
        while not Path(f"stored-{state.global_step - 1}").exists() and time.monotonic() < deadline:
            time.sleep(0.02)
        os.kill(os.getpid(), signal.SIGKILL)


def repeats(prompts, completions, **columns):
    return [float(prompt == completion) for prompt, completion in zip(prompts, completions, strict=True)]


def adapter():
    if script.lora:
        return peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"])
    return None


def reinforced():
    prompts = datasets.Dataset.from_dict({"prompt": ["yes", "no", "maybe"] * 4})
    return trl.GRPOTrainer("model", repeats, arguments, prompts, prompts.select(range(4)), peft_config=adapter())


def supervised():
    model = transformers.AutoModelForCausalLM.from_pretrained("model")
    if script.lora:
        model = peft.get_peft_model(model, adapter())
    tokens = torch.randint(1, 4, (24, 6), generator=torch.Generator().manual_seed(0))
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    collate = transformers.default_data_collator
    return transformers.Trainer(model, arguments, collate, rows, rows[:8], processing_class=tokenizer)


def digest_of_weights():
    digest = hashlib.sha256()
    for module in trainer.model.modules():
        if hasattr(module, "reshard"):  # After an evaluation, FSDP2 may still hold whole weights.
            module.reshard()
    for parameter in trainer.model.parameters():
        piece = getattr(parameter, "ds_tensor", parameter).detach()
        if isinstance(piece, DTensor):
            piece = piece.to_local()
        digest.update(piece.float().cpu().numpy().tobytes())
    return digest.hexdigest()


TRAINERS = {"transformers": (transformers.TrainingArguments, supervised), "trl": (trl.GRPOConfig, reinforced)}
kind, make_trainer = TRAINERS[sys.argv[1]]
script, arguments = transformers.HfArgumentParser([Script, kind]).parse_args_into_dataclasses(sys.argv[2:])
transformers.set_seed(0)
trainer = make_trainer()
watch = Watch()
trainer.add_callback(watch)
trainer.train(resume_from_checkpoint=arguments.resume_from_checkpoint)
ended = {
    "rates": watch.rates,
    "weights": digest_of_weights(),
    "backend": arguments.distributed_state.distributed_type.value,
    "clipping": getattr(trainer.optimizer.optimizer, "clip_grad", None),
}
Path(f"ended-{arguments.learning_rate}-{arguments.process_index}.txt").write_text(json.dumps(ended))
