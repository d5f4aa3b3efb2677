"""Sweep the learning rate of TRL's GRPOTrainer on a pretrained model that learns to add, with halving.

    pip install ".[trl]"
    python examples/trl_grpo.py            # a GPU for each trial
    python examples/trl_grpo.py --small    # a few steps on the CPU

Kill it whenever you like. The same command resumes it.
"""

import argparse
import json
import os
import random
import re

from ray import tune

import raytrack

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FULL = {"steps": 90, "rung": 10, "batch": 64, "group": 8, "val_prompts": 128, "k": 4, "rates": 9}
SMALL = {"steps": 2, "rung": 1, "batch": 4, "group": 4, "val_prompts": 3, "k": 2, "rates": 3}


def problems(config):
    """The training and validation sets. No validation pair is trained on, in either order."""
    from datasets import Dataset

    pairs = [(a, b) for a in range(1, 31) for b in range(a, 31)]
    random.Random(0).shuffle(pairs)
    held_out = config["val_prompts"]
    rows = [
        {"prompt": f"Question: What is {a} + {b}?\nAnswer: {a} + {b} =", "total": a + b, "held_out": at < held_out}
        for at, (a, b) in enumerate(pairs)
    ]
    return Dataset.from_list(rows[held_out:]), Dataset.from_list(rows[:held_out])


def train(config):
    from trl import GRPOConfig, GRPOTrainer

    def right(prompts, completions, total, held_out, trainer_state, **_):
        if held_out[0]:
            with open(os.path.join(config["completions"], f"{tune.get_context().get_trial_id()}.jsonl"), "a") as log:
                print(json.dumps([trainer_state.global_step, os.getpid(), prompts, completions]), file=log)
        return [float(re.findall(r"\d+", text)[:1] == [str(one)]) for text, one in zip(completions, total, strict=True)]

    training, validation = problems(config)
    arguments = GRPOConfig(
        "output",
        learning_rate=config["lr"],
        max_steps=config["steps"],
        per_device_train_batch_size=config["batch"],
        per_device_eval_batch_size=4 * config["batch"],
        num_generations=config["group"],
        max_completion_length=4,
        gradient_checkpointing=False,
        use_cpu=config["small"],
        bf16=not config["small"],
        model_init_kwargs={"dtype": "float32"},
        logging_steps=1,
        disable_tqdm=True,
    )
    trainer = GRPOTrainer(MODEL, right, arguments, train_dataset=training, eval_dataset=validation)
    raytrack.integrations.trl.fit(trainer, k=config["k"], save_every=600)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--storage-path", default=os.path.abspath("results"))
    parser.add_argument("--completions", default="completions", help="a folder for the validations' completions")
    args = parser.parse_args()
    size = SMALL if args.small else FULL
    os.makedirs(args.completions, exist_ok=True)
    rates = [1e-6 * 100 ** (at / (size["rates"] - 1)) for at in range(size["rates"])]
    space = {
        **size,
        "lr": tune.grid_search(rates),
        "small": args.small,
        "completions": os.path.abspath(args.completions),
    }
    halving = raytrack.PassKHalvingScheduler(max_t=size["steps"], grace_period=size["rung"])
    keep = tune.CheckpointConfig(num_to_keep=1, checkpoint_score_attribute="val/pass_k")
    tuner = tune.Tuner(
        tune.with_resources(train, {"cpu": 1, "gpu": 0 if args.small else 1}),
        param_space=space,
        tune_config=tune.TuneConfig(scheduler=halving, reuse_actors=True),
        run_config=tune.RunConfig("trl_grpo", args.storage_path, checkpoint_config=keep, verbose=0),
    )
    best = raytrack.load(raytrack.fit_or_resume(tuner)).best("val/pass_k")
    print(f"pass@{size['k']} {best.score('val/pass_k'):.3f} with lr={best.config['lr']:.2g}: {best.path}")
