"""The peak memory of ``raytrack export`` on a model of 1 GB, beside the usual way to do the same.

The model has the shape of Qwen2.5-0.5B, in bfloat16 with random weights: its tied embedding is over a quarter of it.
Each export is a process of its own. Its peak is its largest resident size, with the libraries and with mapped files.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pyarrow.fs import LocalFileSystem

from benchmarks import sharding
from benchmarks.common import table
from raytrack.engine.events import Committed, Named, Reported, SaveBegan, SessionBegan, Started
from raytrack.store.folder import Folder
from raytrack.store.journal import Journal

_LOAD = "from transformers import AutoModelForCausalLM as Model\n"
_SAVE = "from safetensors.torch import save_file\nimport torch\n"
_UNTIED = "save_file({name: weight for name, weight in state.items() if name != 'lm_head.weight'}, out + '/model')"
# For each kind of checkpoint: the name of its peer, and its code, which has ``base``, ``saved`` and ``out``.
PEERS = {
    "whole": ("from_pretrained, save_pretrained", _LOAD + "Model.from_pretrained(saved).save_pretrained(out)"),
    "lora": (
        "merge_and_unload",
        _LOAD + "from peft import PeftModel\n"
        "PeftModel.from_pretrained(Model.from_pretrained(base), saved).merge_and_unload().save_pretrained(out)",
    ),
    "lightning": ("torch.load", _SAVE + "state = torch.load(saved + '/checkpoint.ckpt')['state_dict']\n" + _UNTIED),
    "state": (
        "dcp_to_torch_save",
        "from torch.distributed.checkpoint.format_utils import *\ndcp_to_torch_save(saved, out + '/model')",
    ),
    "fsdp": (
        "merge_fsdp_weights",
        "from accelerate.utils import merge_fsdp_weights\nmerge_fsdp_weights(saved + '/pytorch_model_fsdp_0', out)",
    ),
    "zero3": (
        "zero_to_fp32",
        "from deepspeed.utils.zero_to_fp32 import *\nconvert_zero_checkpoint_to_fp32_state_dict(saved, out)",
    ),
    "verl": (
        "verl.model_merger",
        "import runpy\n"
        "sys.argv[1:] = ['merge', '--backend=fsdp', f'--local_dir={saved}/actor', f'--target_dir={out}']\n"
        "runpy.run_module('verl.model_merger', run_name='__main__')",
    ),
}
_LIBRARIES = {"zero3": "deepspeed", "verl": "verl"}


def make(root, kinds):
    """Save the model in each way. It runs apart, as a child would inherit this process's peak."""
    import peft
    import torch
    import transformers

    from raytrack.integrations.huggingface.origin import describe, frozen_samples
    from raytrack.results.model_origin import ORIGIN
    from raytrack.state.staging import Stager

    sizes = {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24, "num_attention_heads": 14}
    config = transformers.Qwen2Config(num_key_value_heads=2, tie_word_embeddings=True, **sizes)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    noise = torch.randn(2**20) / 50
    for parameter in model.parameters():
        for block in parameter.data.view(-1).split(len(noise)):
            block.copy_(noise[: len(block)])
    model.save_pretrained(root / "base")

    model = transformers.AutoModelForCausalLM.from_pretrained(root / "base")
    if "whole" in kinds:
        model.save_pretrained(root / "whole")
    if "lightning" in kinds:
        (root / "lightning").mkdir()
        torch.save({"state_dict": model.state_dict()}, root / "lightning/checkpoint.ckpt")
    if "state" in kinds:
        Stager().stage({"model": model}).write(LocalFileSystem(), str(root / "state"), 0, 1, lambda item: [item])
    if "lora" in kinds:
        adapted = peft.get_peft_model(
            model, peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
        )
        adapted.save_pretrained(root / "lora")
        (root / "lora" / ORIGIN).write_text(json.dumps(vars(describe(adapted, frozen_samples(adapted)))))
    sharded = [kind for kind in kinds if kind in ("fsdp", "verl", "zero3")]
    if sharded:
        sharding.save(root / "base", root, sharded)


def store(saved, experiment):
    """Move a folder into a sweep of one trial, as its one checkpoint, and return where it now is."""
    checkpoint = experiment / "trial/checkpoint_000000"
    checkpoint.parent.mkdir(parents=True)
    saved.rename(checkpoint)
    folder = Folder(LocalFileSystem(), str(experiment))
    row = {"score": 1.0, "training_iteration": 1}
    saving = [Reported(row), SaveBegan(checkpoint.name, 1), Committed(checkpoint.name, row, 1)]
    journals = {
        "raytrack": [SessionBegan(0, {"metric": "score", "mode": "max"}, {})],
        "trial": [Named("trial", "trial"), Started(0, {}, 0), *saving],
    }
    for name, events in journals.items():
        journal = Journal(folder / name / "journal")
        journal.read()
        journal.append(events)
    return checkpoint


def measured(*words):
    """Run Python, and return its peak in bytes and its seconds."""
    began = time.perf_counter()
    with tempfile.TemporaryFile("w+") as output:
        variables = os.environ | sharding.variables()
        process = subprocess.Popen([sys.executable, *map(str, words)], env=variables, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            output.seek(0)
            raise RuntimeError(output.read()[-4000:])
    return usage.ru_maxrss * 1024, time.perf_counter() - began


def cell(peak, seconds, size):
    return f"{peak / size:.2f}x, {seconds:.0f} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=f"of {', '.join(PEERS)}; by default all that can run")
    parser.add_argument("--make", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    kinds = args.kinds or [kind for kind in PEERS if kind not in _LIBRARIES or sharding.is_installed(_LIBRARIES[kind])]
    if args.make:
        make(args.make, kinds)
        return

    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        out = root / "out"
        measured("-m", "benchmarks.export", "--make", root, *kinds)
        size = (root / "base/model.safetensors").stat().st_size
        for kind in kinds:
            saved = store(root / kind, root / f"sweep-{kind}")
            ours = measured("-m", "raytrack", "export", root / f"sweep-{kind}", out)
            shutil.rmtree(out)
            out.mkdir()
            peer, code = PEERS[kind]
            peers = measured("-c", f"import sys\nbase, saved, out = sys.argv[1:]\n{code}", root / "base", saved, out)
            shutil.rmtree(out)
            shutil.rmtree(saved)
            rows.append([kind, cell(*ours, size), f"{cell(*peers, size)} ({peer})", f"{ours[0] / peers[0]:.2f}"])
    table(rows, [f"peak memory, in models of {size / 1e9:.2f} GB", "raytrack", "peer", "ratio of the peaks"])


if __name__ == "__main__":
    main()
