"""Trains each config of a project without raytrack: ``python -m tests.referee.bare SCRIPT RANKS [STACK]``.

It leaves ``model/``, ``data/`` and ``truth.json`` in its folder. The libraries are imported once. Each rank of each
training is a fork of this process, so that no training sees what another left behind.
"""

import contextlib
import importlib
import json
import multiprocessing
import os
import runpy
import shutil
import socket
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tests.referee import projects
from tests.referee.mixtures import EVAL_STEPS, RATES, STEPS, Mixture
from tests.referee.truth import Validation
from tests.referee.weights import read_weights

WORDS = ["<end>", "yes", "no", "maybe"]
_PROMPTS = WORDS[1:]
_LIBRARIES = {
    "wandb": ["wandb"],
    "lightning": ["lightning"],
    "transformers": ["transformers.trainer", "transformers.models.gpt2.modeling_gpt2"],
    "sft": ["trl.trainer.sft_trainer", "transformers.models.gpt2.modeling_gpt2"],
    "grpo": ["trl.trainer.grpo_trainer", "transformers.models.gpt2.modeling_gpt2"],
}


def write_model(script: str) -> None:
    import tokenizers
    import transformers

    numbers = {word: number for number, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, unk_token="<end>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained("model")
    transformers.set_seed(0)
    sizes = {"vocab_size": len(WORDS), "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 16}
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes, **no_dropout)
    if script == "grpo":
        config.initializer_range = 0.2  # LoRA cannot grow the embeddings, and small ones allow no confident answer.
    transformers.GPT2LMHeadModel(config).save_pretrained("model")


def write_data(script: str) -> None:
    """In the texts, training sees only "yes" and the validation also "no". So the validation loss falls, then rises."""
    if script == "grpo":
        splits = {
            "train": [{"prompt": word, "split": "train"} for word in _PROMPTS * 8],
            "test": [{"prompt": word, "split": "test"} for word in _PROMPTS * 32],
        }
    else:
        splits = {
            "train": [{"text": f"{WORDS[1 + row % 3]} {WORDS[1 + row // 6]}" + " yes" * 10} for row in range(16)],
            "test": [{"text": f"{word} yes yes no yes maybe yes no yes no"} for word in [*_PROMPTS, "yes"]],
        }
    Path("data").mkdir()
    for split, rows in splits.items():
        Path(f"data/{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def train_rank(words: list[str], rank: int, ranks: int, port: int) -> None:
    if ranks > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        # A rank can hang for ever as gloo is taken down, after all is saved. So leave that to the process's exit.
        importlib.import_module("torch.distributed").destroy_process_group = lambda *groups: None
    sys.argv = words
    sys.path.insert(0, os.getcwd())
    with open(f"printed-{rank}.txt", "w") as printed, contextlib.redirect_stdout(printed):
        runpy.run_path(words[0], run_name="__main__")
    assert "raytrack" not in sys.modules


def printed_validations() -> list[Validation]:
    validations = []
    for line in Path("printed-0.txt").read_text().splitlines():
        if line.startswith("validation"):
            _, step, score = line.split()
            validations.append(Validation(int(step), float(score), {}))
    return validations


def lightning_validations() -> list[Validation]:
    import torch

    validations = []
    for path in Path("output").glob("*.ckpt"):
        checkpoint = torch.load(path, weights_only=False)
        [saver] = checkpoint["callbacks"].values()
        validations.append(Validation(checkpoint["global_step"], saver["current_score"].item(), read_weights(path)))
    return sorted(validations, key=lambda validation: validation.step)


def hugging_face_validations(score_of: Callable[[Path], float]) -> list[Validation]:
    validations = []
    for step in range(EVAL_STEPS, STEPS + 1, EVAL_STEPS):
        checkpoint = Path(f"output/checkpoint-{step}")
        validations.append(Validation(step, score_of(checkpoint), read_weights(checkpoint)))
    return validations


def last_eval_loss(checkpoint: Path) -> float:
    return json.loads((checkpoint / "trainer_state.json").read_text())["log_history"][-1]["eval_loss"]


def pass_at_2(checkpoint: Path) -> float:
    """The exact pass@2 of an adapter, which a validation estimates by sampling."""
    import peft
    import torch
    import transformers

    model = peft.PeftModel.from_pretrained(transformers.GPT2LMHeadModel.from_pretrained("model"), checkpoint)
    prompts = torch.tensor([[WORDS.index(word)] for word in _PROMPTS])
    chances = model.eval()(prompts).logits[:, -1].softmax(-1)
    misses = 1 - chances[:, WORDS.index("yes")]
    return (1 - misses**2).mean().item()


def record(script: str) -> None:
    if script == "wandb":
        validations = printed_validations()
    elif script == "lightning":
        validations = lightning_validations()
    elif script == "grpo":
        validations = hugging_face_validations(pass_at_2)
    else:
        validations = hugging_face_validations(last_eval_loss)
    Path("validations.json").write_text(json.dumps([asdict(validation) for validation in validations]))


def in_forks(function: Callable[..., None], *calls: tuple[Any, ...]) -> None:
    """Make the calls side by side, each in its own process."""
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=function, args=arguments) for arguments in calls]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
        if process.exitcode:
            sys.exit(f"{function.__name__} failed")


def main(script: str, ranks: int, stack: str | None = None) -> None:
    for library in _LIBRARIES[script]:
        importlib.import_module(library)
    if stack:
        importlib.import_module("tests.stacks.rig.on_cpu")
    if script in ("transformers", "sft", "grpo"):
        in_forks(write_model, (script,))
        write_data(script)

    mixture = Mixture(script, stack=stack, saving="every-validation")
    changes = {}
    if script == "grpo":
        # A bare evaluation would use up random numbers of the training's. raytrack promises that its own do not.
        changes["eval_strategy"] = "no"
    projects.write_script(mixture, Path.cwd(), **changes)

    truth = {}
    for rate in RATES[script]:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        words = [*projects.script_words(mixture), f"--learning_rate={rate}"]
        in_forks(train_rank, *[(words, rank, ranks, port) for rank in range(ranks)])
        in_forks(record, (script,))
        truth[rate] = json.loads(Path("validations.json").read_text())
        shutil.rmtree("output", ignore_errors=True)
    Path("truth.json").write_text(json.dumps(truth))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), *sys.argv[3:])
