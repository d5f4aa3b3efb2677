"""Write a TRL project that trains on a laptop in seconds, for the tutorial: ``python tiny_project.py FOLDER``.

The model knows three words, and is rewarded for repeating the prompt. Nothing is downloaded.
"""

import json
import sys
from pathlib import Path

import tokenizers
import transformers

WORDS = ["yes", "no", "maybe"]
REWARDS = """\
def repeats(prompts, completions, **columns):
    return [float(prompt == completion) for prompt, completion in zip(prompts, completions)]
"""
SETTINGS = """\
model_name_or_path: model
dataset_name: data
reward_funcs: [rewards.repeats]
output_dir: output
max_completion_length: 1
max_steps: 24
eval_strategy: steps
eval_steps: 8
use_cpu: true
bf16: false
"""


def write(folder):
    (folder / "data").mkdir(parents=True, exist_ok=True)
    numbered = {word: number for number, word in enumerate(["<end>", *WORDS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbered, unk_token="<end>"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(folder / "model")
    transformers.set_seed(0)
    config = transformers.GPT2Config(vocab_size=4, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder / "model")
    for split in ("train", "test"):
        (folder / f"data/{split}.jsonl").write_text("".join(json.dumps({"prompt": word}) + "\n" for word in WORDS * 8))
    (folder / "rewards.py").write_text(REWARDS)
    (folder / "grpo.yaml").write_text(SETTINGS)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
